// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The audit probes. They only look, so they load where BPF LSM programs do not.

#define RING_BYTES (1 << 24)
#include "common.h"

#define SECCOMP_FILTERED 2
#define SECCOMP_KILLED 3
#define OF_32_BITS (1 << 29) // marks the number of a 32-bit call in a record
#define SOCKETCALL_CONNECT 3
#define HALF (PATH_BYTES / 2)

// One for each program, since the kernel runs no program twice at once on a CPU.
struct scratch {
	struct record record;
	struct walk walk;
};

struct {
	NUMBER(type, PERCPU_ARRAY);
	NUMBER(max_entries, 2);
	TYPE(key, u32);
	TYPE(value, struct scratch);
} scratches SEC(".maps");

INLINE long copy_path(struct scratch *scratch, struct file *file, u32 most)
{
	char *path = spell(&scratch->walk, READ(file->f_path.mnt), READ(file->f_path.dentry));
	scratch->record.text[0] = 0;
	return path ? probe_read_kernel_str(scratch->record.text, most, path) : 1;
}

// The text is the file that runs, then the arguments as the new program has them. `number` is their whole length.
SEC("tp_btf/sched_process_exec") int on_exec(u64 *arguments)
{
	struct who who;
	u32 slot = 0;
	struct subject *subject = find_subject(&who);
	struct scratch *scratch = map_lookup_elem(&scratches, &slot);
	if (!subject || !scratch || !(subject->kinds & 1 << EXEC))
		return 0;
	struct mm_struct *memory = get_current_task_btf()->mm;
	u64 at = copy_path(scratch, READ(((struct linux_binprm *)arguments[2])->file), HALF);
	u64 length = scratch->record.number = memory->arg_end - memory->arg_start;
	asm volatile("" : "+r"(at), "+r"(length));
	if (at > HALF)
		at = 0;
	if (length > HALF)
		length = HALF;
	probe_read_user(scratch->record.text + at, length, (void *)memory->arg_start);
	report(subject, &who, &scratch->record, EXEC, at + length);
	return 0;
}

// One hook serves opens, connections and denied calls. What concerns none of them leaves in the first lines.
SEC("tp_btf/sys_exit") int on_return(u64 *arguments)
{
	struct pt_regs *registers = (void *)arguments[0];
	long result = arguments[1];
	int number = CALL_NUMBER(registers);
	struct task_struct *task = get_current_task_btf();
	int narrow = IS_32_BIT(task, registers);
	int by_path = narrow ? number == OPEN_32 || number == CREAT_32 : number == OPEN || number == CREAT;
	int opens = by_path || number == (narrow ? OPENAT_32 : OPENAT) || number == OPENAT2;
	int multiplexed = narrow && number == SOCKETCALL;
	int connects = number == (narrow ? CONNECT_32 : CONNECT);
	int mode = task->seccomp.mode;
	int refused = mode == SECCOMP_KILLED || (mode == SECCOMP_FILTERED && result == -EPERM);
	if (!opens && !connects && !multiplexed && !refused)
		return 0;

	struct who who;
	struct subject *subject = find_subject(&who);
	if (!subject || !subject->kinds)
		return 0;
	u32 slot = 1;
	struct scratch *scratch = map_lookup_elem(&scratches, &slot);
	if (!scratch)
		return 0;
	struct record *record = &scratch->record;
	u64 given[6] = CALL_ARGUMENTS(registers);
	if (narrow) {
		u64 halves[6] = CALL_ARGUMENTS_32(registers);
		__builtin_memcpy(given, halves, sizeof given);
	}
	if (multiplexed && !refused) {
		u32 words[3];
		if (given[0] != SOCKETCALL_CONNECT || probe_read_user(words, sizeof words, (void *)given[1]))
			return 0;
		given[1] = words[1], given[2] = words[2], connects = 1;
	}
	record->number = narrow ? number | OF_32_BITS : number;
	record->error = result < 0 && mode != SECCOMP_KILLED ? -result : 0;
	if (refused) { // Perhaps not by the filter. Whoever knows the filter can tell from the arguments.
		__builtin_memcpy(record->text, given, sizeof given);
		report(subject, &who, record, REFUSED_CALL, sizeof given);
	} else if (connects) {
		__builtin_memset(record->text, 0, 24); // It held another subject's record.
		if (!probe_read_user(record->text, (u32)given[2] < 24 ? 8 : 24, (void *)given[1]))
			report(subject, &who, record, CONNECTED, 24);
	} else if (result >= 0 && subject->kinds & 1 << OPENED) {
		struct file *file = READ(task->files->fdt->fd[(u32)result]);
		record->number = READ(file->f_flags);
		report(subject, &who, record, OPENED, copy_path(scratch, file, PATH_BYTES));
	} else if (result == -EACCES || result == -EROFS) {
		void *path = (void *)(by_path ? given[0] : given[1]);
		report(subject, &who, record, REFUSED_OPEN, probe_read_user_str(record->text, PATH_BYTES, path));
	}
	return 0;
}
