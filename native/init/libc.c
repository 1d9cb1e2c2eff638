/* The few functions of the C library that this program calls. With no library to link, it is a few pages large and
 * starts at once, and building it takes a second. Their declarations are musl's. */
#include "init.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
__asm__(".globl _start, clone_on_stack, kernel\n"
        "_start: and $-16, %rsp; call start\n"
        "clone_on_stack: mov $56, %eax; syscall; test %eax, %eax; jnz 1f; call *%rdx; 1: ret\n"
        "kernel: mov %rdi, %rax; mov %rsi, %rdi; mov %rdx, %rsi; mov %rcx, %rdx; mov %r8, %r10; mov %r9, %r8\n"
        "        mov 8(%rsp), %r9; syscall; ret");
#else
__asm__(".globl _start, clone_on_stack, kernel\n"
        "_start: bl start\n"
        "clone_on_stack: mov x8, 220; svc 0; cbnz x0, 1f; blr x2; 1: ret\n"
        "kernel: mov x8, x0; mov x0, x1; mov x1, x2; mov x2, x3; mov x3, x4; mov x4, x5; mov x5, x6; svc 0; ret");
#endif
long kernel(long number, long a, long b, long c, long d, long e, long f);

uintptr_t __stack_chk_guard;
int failed_call;

void __stack_chk_fail(void) { _exit(125); }

__attribute__((no_stack_protector, used)) void start(void)
{
    CALL(getrandom, &__stack_chk_guard, sizeof __stack_chk_guard, 4 /* GRND_INSECURE: it never waits */);
    begin();
}

int *__errno_location(void)
{
    static int code;
    return &code;
}

long call(const long words[7])
{
    long result = kernel(words[0], words[1], words[2], words[3], words[4], words[5], words[6]);
    return result < 0 && result > -4096 ? errno = -result, failed_call = words[0], -1 : result;
}

void _exit(int status)
{
    for (;;)
        CALL(exit_group, status);
}

size_t strlen(const char *text) { return strchrnul(text, 0) - text; }
char *stpcpy(char *to, const char *from) { return (char *)mempcpy(to, from, strlen(from) + 1) - 1; }
void *mempcpy(void *to, const void *from, size_t size) { return (char *)memcpy(to, from, size) + size; }

char *strchrnul(const char *text, int wanted)
{
    while (*text && *text != wanted)
        text++;
    return (char *)text;
}

void *memcpy(void *to, const void *from, size_t size)
{
    while (size--)
        ((char *)to)[size] = ((const char *)from)[size];
    return to;
}

void *memset(void *to, int byte, size_t size)
{
    while (size--)
        ((char *)to)[size] = byte;
    return to;
}

int memcmp(const void *one, const void *other, size_t size)
{
    for (const unsigned char *a = one, *b = other; size--; a++, b++)
        if (*a != *b)
            return *a - *b;
    return 0;
}
