/* Makes the i386 system calls that its arguments spell out, and prints each result. It needs no C library.
 *
 * A call is its number and its arguments, and "," ends it. An argument is a number, "$N" for the result of call N,
 * ":text" for a string, or "[", more arguments and "]" for an array of 32-bit words. "@" prints the last array.
 * Built for x86-64, it makes the same calls with `int 0x80`, and with rubbish in the upper half of each register. */
typedef unsigned int word;

static word results[64], arrays[32][32], (*next_array)[32] = arrays;
static char strings[8192], *next_string = strings;
static char **argument;

word call(word *words);
#ifdef __x86_64__
__asm__(".text\n.globl _start, call\n_start: mov %rsp, %rdi; call start\n"
        "call: push %rbx; push %rbp; mov (%rdi), %eax; mov 4(%rdi), %ebx; mov 8(%rdi), %ecx; mov 12(%rdi), %edx\n"
        "mov 16(%rdi), %esi; mov 24(%rdi), %ebp; mov 20(%rdi), %edi\n"
        "bts $40, %rbx; bts $40, %rcx; bts $40, %rdx; bts $40, %rsi; bts $40, %rdi\n"
        "int $0x80; pop %rbp; pop %rbx; ret");
#else
__asm__(".text\n.globl _start, call\n_start: push %esp; call start\n"
        "call: push %ebx; push %ebp; push %esi; push %edi; mov 20(%esp), %edi; mov (%edi), %eax; mov 4(%edi), %ebx\n"
        "mov 8(%edi), %ecx; mov 12(%edi), %edx; mov 16(%edi), %esi; mov 24(%edi), %ebp; mov 20(%edi), %edi\n"
        "int $0x80; pop %edi; pop %esi; pop %ebp; pop %ebx; ret");
#endif

static word number(const char *text)
{
    word value = 0;
    while (*text)
        value = value * 10 + *text++ - '0';
    return value;
}

static void print(word value)
{
    static char text[16];
    static word words[7] = {4, 1};
    char *at = text + sizeof text;
    for (*--at = '\n'; *--at = '0' + value % 10, value /= 10;)
        continue;
    words[2] = (long)at, words[3] = text + sizeof text - at;
    call(words);
}

static word *parse(void)
{
    word *words = *next_array++;
    for (word *at = words; **argument != ',' && **argument != ']'; at++) {
        char *text = *argument++;
        if (*text == ':')
            for (*at = (long)next_string; (*next_string++ = *++text);)
                continue;
        else
            *at = *text == '[' ? (long)parse() : *text == '$' ? results[number(text + 1)] : number(text);
    }
    argument++;
    return words;
}

void start(char **stack)
{
    static word leave[7] = {1};
    argument = stack + 2;
    for (word *result = results; *argument;) {
        if (**argument != '@')
            print(*result++ = call(parse()));
        else
            for (int at = !argument++; at < 16; at++)
                print(next_array[-1][at]);
    }
    call(leave);
}
