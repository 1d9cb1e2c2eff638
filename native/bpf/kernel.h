// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The little of the kernel that the programs use. libbpf finds each field in the running kernel (CO-RE).

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define NUMBER(name, value) int (*name)[value]
#define TYPE(name, type) typeof(type) *name

enum { HASH = 1, ARRAY = 2, PERCPU_ARRAY = 6, LPM_TRIE = 11, RINGBUF = 27, TASK_STORAGE = 29 };
enum { PF_FORKNOEXEC = 0x40 };
enum { NO_PREALLOC = 1, CREATE_IF_MISSING = 1 };
enum { EPERM = 1, EACCES = 13, EINVAL = 22, EROFS = 30 };

static void *(*const map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const get_current_comm)(void *to, u32 size) = (void *)16;
static long (*const probe_read_user)(void *to, u32 size, const void *from) = (void *)112;
static long (*const probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const probe_read_user_str)(void *to, u32 size, const void *from) = (void *)114;
static long (*const probe_read_kernel_str)(void *to, u32 size, const void *from) = (void *)115;
static u64 (*const get_current_ancestor_cgroup_id)(int level) = (void *)123;
static u64 (*const ktime_get_boot_ns)(void) = (void *)125;
static long (*const ringbuf_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static void *(*const task_storage_get)(void *map, void *task, void *value, u64 flags) = (void *)156;
static struct task_struct *(*const get_current_task_btf)(void) = (void *)158;
static long (*const loop)(u32 times, void *step, void *context, u64 flags) = (void *)181;

// For a pointer whose type the verifier does not know. It gives zero where the memory cannot be read.
#define READ(place) ({ typeof(place) value_; probe_read_kernel(&value_, sizeof value_, &(place)); value_; })

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ns_common { u32 inum; };
struct pid_namespace { struct ns_common ns; struct task_struct *child_reaper; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { u32 level; struct upid numbers[1]; };
struct qstr { u32 len; const u8 *name; };
struct dentry { struct dentry *d_parent; struct qstr d_name; };
struct vfsmount { struct dentry *mnt_root; };
struct mnt_namespace;
struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
	struct mnt_namespace *mnt_ns;
};
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct file { struct path f_path; u32 f_flags; };
struct fdtable { u32 max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };
struct mm_struct { unsigned long arg_start, arg_end; };
struct seccomp { int mode; };
struct linux_binprm { struct file *file; };
struct nsproxy { struct pid_namespace *pid_ns_for_children; };
struct thread_info { u32 status; };
struct task_struct {
	struct thread_info thread_info;
	int tgid;
	u32 flags;
	struct nsproxy *nsproxy;
	struct task_struct *real_parent;
	struct pid *thread_pid;
	struct task_struct *group_leader;
	u64 start_boottime;
	struct files_struct *files;
	struct mm_struct *mm;
	struct seccomp seccomp;
};

#if defined(x86_64)
struct pt_regs { unsigned long orig_ax, di, si, dx, r10, r8, r9, bx, cx, bp; };
#define CALL_NUMBER(r) ((r)->orig_ax)
#define CALL_ARGUMENTS(r) {(r)->di, (r)->si, (r)->dx, (r)->r10, (r)->r8, (r)->r9}
enum { OPEN = 2, CREAT = 85, OPENAT = 257, OPENAT2 = 437, CONNECT = 42 };
#define IS_32_BIT(task, r) ((task)->thread_info.status & 2) // TS_COMPAT
#define CALL_ARGUMENTS_32(r) {(u32)(r)->bx, (u32)(r)->cx, (u32)(r)->dx, (u32)(r)->si, (u32)(r)->di, (u32)(r)->bp}
enum { OPEN_32 = 5, CREAT_32 = 8, OPENAT_32 = 295, CONNECT_32 = 362, SOCKETCALL = 102 };
#elif defined(aarch64)
struct pt_regs { u64 regs[31]; u64 pstate, orig_x0; int syscallno; };
#define CALL_NUMBER(r) ((r)->syscallno)
#define CALL_ARGUMENTS(r) {(r)->orig_x0, (r)->regs[1], (r)->regs[2], (r)->regs[3], (r)->regs[4], (r)->regs[5]}
enum { OPEN = -2, CREAT = -3, OPENAT = 56, OPENAT2 = 437, CONNECT = 203 };
#define IS_32_BIT(task, r) ((r)->pstate & 0x10) // PSR_MODE32_BIT
#define CALL_ARGUMENTS_32(r) \
	{(u32)(r)->orig_x0, (u32)(r)->regs[1], (u32)(r)->regs[2], (u32)(r)->regs[3], (u32)(r)->regs[4], (u32)(r)->regs[5]}
enum { OPEN_32 = 5, CREAT_32 = 8, OPENAT_32 = 322, CONNECT_32 = 283, SOCKETCALL = -4 };
#endif

#pragma clang attribute pop
