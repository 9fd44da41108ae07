// Runs a compiled kernel over a grid: one fiber per GPU thread, one threadgroup
// at a time. In checked builds the compiler reports every load and store here.
#include <link.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

using u32 = uint32_t;
using float4 = float __attribute__((ext_vector_type(4)));

// Keep in step with emu::Op in metal_stdlib and cuda_shim.h.
enum Op { SHUFFLE, SUM_F32, SUM_F16, SUM_INT, MAX_F32, MAX_INT, MAX_UINT,
          MIN_F32, MIN_INT, MIN_UINT, MMA, WARP_MMA, SIMD_BARRIER, GROUP_BARRIER, READY, DONE };

struct Buffer {  // keep in step with machine.py
  const char* name;
  uintptr_t base;
  size_t bytes;
  u32 itemsize, writable, initialised;
  uint64_t bytes_read;
};
struct Report { char message[256]; uintptr_t pc; };
struct Global { uintptr_t base, bytes, padded; const char* name; void* unused[4]; };

// Saves the callee-saved registers and swaps stacks (x86-64 System V).
extern "C" void emu_switch(void** save, void* resume);
asm(".text\nemu_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "pop %rax; jmp *%rax");

namespace {
constexpr size_t STACK = 64 << 10, MAX_THREADS = 1024;
enum Space { DEVICE, THREADGROUP };

struct Fiber {
  void* sp;
  Op op;
  int site;
  u32 bits, arg, result, index, serial;
  float4 ab, c, a[2];  // CUDA has its first operand in `a`, and its second in `ab`
  u32 id[22];  // see ATTRIBUTES in translation.py
};
struct Stamp { u32 serial, time; };  // which thread, and when; serial 0 = never
struct Cell { Stamp write, read[2]; };
struct Region : Buffer { Space space; std::vector<Cell> cells; };

Fiber fibers[MAX_THREADS], *me;
char* stacks;
void* scheduler;
void (*kernel)();
Report* report;
std::vector<Region> regions;
std::vector<Global> globals;
u32 now, first_serial, group_fence[2], simd_fence[32][2];

template <class... A> void record(const char* format, A... args) {
  if (!report->message[0]) snprintf(report->message, sizeof report->message, format, args...);
}
template <class... A> void fail(void* pc, const char* format, A... args) {
  record(format, args...);
  report->pc = uintptr_t(pc) - 1;
  emu_switch(&me->sp, scheduler);
}

// ---- Memory checks ----
bool ordered(Stamp s, Space space) {
  if (!s.serial || s.serial == me->serial) return true;
  if (s.serial < first_serial) return false;  // another threadgroup
  u32 simd = (s.serial - first_serial) / 32;
  return s.time < group_fence[space] || (simd == me->index / 32 && s.time < simd_fence[simd][space]);
}

void track(Region& r, size_t i, bool write, void* pc) {
  Cell& c = r.cells[i];
  if (!write && !c.write.serial && !r.initialised)
    fail(pc, "uninitialised read of %s at byte %zu", r.name, i * r.itemsize);
  // Lanes of one SIMD-group often store the same value to one place: allow it.
  bool twin = write && c.write.serial >= first_serial &&
              (c.write.serial - first_serial) / 32 == me->index / 32;
  bool race = !twin && !ordered(c.write, r.space);
  if (write) race |= !ordered(c.read[0], r.space) || !ordered(c.read[1], r.space);
  if (race)
    fail(pc, "data race: %s of %s at byte %zu", write ? "write" : "read", r.name, i * r.itemsize);
  (write ? c.write : c.read[!ordered(c.read[0], r.space)]) = {me->serial, now};
}

void touch(uintptr_t at, size_t n, bool write, void* pc) {
  if (!me || at - uintptr_t(stacks + me->index * STACK) < STACK) return;
  Region* nearest = &regions[0];
  auto distance = [at](Region* r) { return at < r->base ? r->base - at : at + 1 - std::min(at, r->base + r->bytes); };
  for (Region& r : regions) {
    if (at < r.base || at + n > r.base + r.bytes) continue;
    if (write && !r.writable) fail(pc, "write to read-only %s", r.name);
    if (!write) r.bytes_read += n;
    if (r.writable)
      for (size_t i = (at - r.base) / r.itemsize; i * r.itemsize < at + n - r.base; i++) track(r, i, write, pc);
    return;
  }
  Dl_info info;  // compiler-made constant tables
  if (!write && at < uintptr_t(kernel) + (1 << 20) && dladdr((void*)at, &info)) {
    bool redzone = false;
    for (Global& g : globals) redzone |= at + n > g.base - 32 && at < g.base + g.padded;
    if (!redzone) return;
  }
  for (Region& r : regions) if (distance(&r) < distance(nearest)) nearest = &r;
  fail(pc, "out-of-bounds %s of %zu bytes at byte %ld of %s (%zu bytes)", write ? "write" : "read",
       n, long(at - nearest->base), nearest->name, nearest->bytes);
}

// -fsanitize=local-bounds has no hook. It executes an illegal instruction.
void on_trap(int, siginfo_t* info, void*) {
  if (!me) abort();
  fail((char*)info->si_addr + 1, "%s", "out-of-bounds access to a thread or threadgroup array");
}

bool in_writable_segment(uintptr_t at) {
  return dl_iterate_phdr([](dl_phdr_info* lib, size_t, void* p) {
    for (auto* h = lib->dlpi_phdr; h < lib->dlpi_phdr + lib->dlpi_phnum; h++)
      if (h->p_type == PT_LOAD && uintptr_t(p) - lib->dlpi_addr - h->p_vaddr < h->p_memsz)
        return int(h->p_flags & PF_W);
    return 0;
  }, (void*)at);
}

// ---- Collectives ----
u32 combine(Op op, u32 a, u32 b) {
  float x = std::bit_cast<float>(a), y = std::bit_cast<float>(b);
  switch (op) {
    case SUM_F32: return std::bit_cast<u32>(x + y);
    case SUM_F16: return std::bit_cast<u32>(float(_Float16(x + y)));
    case MAX_F32: return std::bit_cast<u32>(std::fmax(x, y));
    case MIN_F32: return std::bit_cast<u32>(std::fmin(x, y));
    case MAX_INT: return std::max(int(a), int(b));
    case MIN_INT: return std::min(int(a), int(b));
    case MAX_UINT: return std::max(a, b);
    case MIN_UINT: return std::min(a, b);
    default: return a + b;
  }
}

void multiply_accumulate(Fiber* lanes) {
  auto row = [](int l) { return (l >> 2 & 4) | (l >> 1 & 3); };
  auto col = [](int l) { return (l >> 1 & 4) | (l << 1 & 2); };
  float a[8][8], b[8][8];
  for (int l = 0; l < 32; l++)
    for (int e : {0, 1}) a[row(l)][col(l) + e] = lanes[l].ab[e], b[row(l)][col(l) + e] = lanes[l].ab[2 + e];
  for (int l = 0; l < 32; l++)
    for (int e : {0, 1})
      for (int k = 0; k < 8; k++) lanes[l].c[e] += a[row(l)][k] * b[k][col(l) + e];
}

// mma.m16n8k16, with the fragments laid out as in the PTX manual.
void warp_multiply_accumulate(Fiber* lanes) {
  float a[16][16], b[16][8];
  for (int l = 0; l < 32; l++) {
    for (int i = 0; i < 8; i++) a[l / 4 + (i & 2) * 4][l % 4 * 2 + (i & 1) + (i & 4) * 2] = lanes[l].a[i / 4][i % 4];
    for (int i = 0; i < 4; i++) b[l % 4 * 2 + (i & 1) + (i & 2) * 4][l / 4] = lanes[l].ab[i];
  }
  for (int l = 0; l < 32; l++)
    for (int i = 0; i < 4; i++)
      for (int k = 0; k < 16; k++) lanes[l].c[i] += a[l / 4 + (i & 2) * 4][k] * b[k][l % 4 * 2 + (i & 1)];
}

void fence(u32 (&times)[2], u32 flags) {
  now++;
  for (Space s : {DEVICE, THREADGROUP}) if (flags >> s & 1) times[s] = now;
}

// Completes the SIMD-group call that the lanes wait in. False if there is none.
bool resolve(Fiber* lanes, u32 n) {
  Fiber* first = nullptr;
  u32 active = 0, v[32];
  for (u32 l = 0; l < n; l++) {
    Fiber& f = lanes[l];
    if (f.op >= GROUP_BARRIER) continue;
    if (!first) first = &f;
    if (f.site != first->site || f.op != first->op)
      return record("divergent SIMD calls at lines %d and %d", first->site / 1000, f.site / 1000), false;
    active |= 1u << l, v[l] = f.bits;
  }
  if (!first) return false;
  Op op = first->op;
  if ((op == MMA || op == WARP_MMA) && active != ~0u)
    return record("divergent matrix call at line %d", first->site / 1000), false;
  if (op == MMA) multiply_accumulate(lanes);
  else if (op == WARP_MMA) warp_multiply_accumulate(lanes);
  else if (op == SIMD_BARRIER) fence(simd_fence[first->index / 32], first->arg);
  else if (op != SHUFFLE)  // ascending butterfly over the active lanes; v[0] ends as the result
    for (u32 step = 1, has = active; step < 32; step *= 2)
      for (u32 l = 0; l < 32; l += 2 * step)
        if (has >> (l + step) & 1) v[l] = has >> l & 1 ? combine(op, v[l], v[l + step]) : v[l + step], has |= 1u << l;
  for (u32 l = 0; l < n; l++) {
    Fiber& f = lanes[l];
    if (!(active >> l & 1)) continue;
    if (op == SHUFFLE) f.result = f.arg < 32 && active >> f.arg & 1 ? v[f.arg] : ~0u;  // inactive lane: NaN
    else if (op < MMA) f.result = v[0];
    f.op = READY;
  }
  return true;
}

// ---- Scheduling ----
void fiber_main() {
  kernel();
  me->op = DONE;
  emu_switch(&me->sp, scheduler);
}

// Lockstep: SIMD-groups take turns. Skewed: last first, each running up to the next barrier.
void run_group(u32 n, bool skewed) {
  u32 simds = (n + 31) / 32;
  while (true) {
    bool progress = false;
    for (u32 i = 0; i < simds; i++) {
      u32 s = skewed ? simds - 1 - i : i, width = std::min(32u, n - 32 * s);
      bool resolved;
      do {
        for (u32 l = 0; l < width; l++) {
          me = &fibers[32 * s + (skewed ? width - 1 - l : l)];
          if (me->op == READY) emu_switch(&scheduler, me->sp);
          if (report->message[0]) return;
        }
        progress |= resolved = resolve(&fibers[32 * s], width);
      } while (skewed && resolved);
    }
    if (report->message[0]) return;
    if (progress) continue;
    Fiber* waiter = std::find_if(fibers, fibers + n, [](Fiber& f) { return f.op == GROUP_BARRIER; });
    if (waiter == fibers + n) return;
    for (Fiber* f = fibers; f < fibers + n; f->op = READY, f++)
      if (f->op == DONE || f->site != waiter->site)
        return record("divergent barrier at line %d: thread %u %s", waiter->site / 1000, f->index,
                      f->op == DONE ? "has exited" : "waits at another");
    fence(group_fence, waiter->arg);
  }
}
}  // namespace

extern "C" {
uintptr_t emu_buffer(int i) { return regions[i].base; }
u32 emu_id(int i) { return me->id[i]; }
u32 emu_collective(Op op, u32 bits, u32 arg, int site) {
  me->op = op, me->bits = bits, me->arg = arg, me->site = site;
  emu_switch(&me->sp, scheduler);
  return me->result;
}
float4 emu_mma(float4 ab, float4 c, int site) {
  me->ab = ab, me->c = c;
  emu_collective(MMA, 0, 0, site);
  return me->c;
}
float4 emu_warp_mma(float4 a_low, float4 a_high, float4 b, float4 c, int site) {
  me->a[0] = a_low, me->a[1] = a_high, me->ab = b, me->c = c;
  emu_collective(WARP_MMA, 0, 0, site);
  return me->c;
}

// Launches like dispatchThreads: threadgroups at the grid's edge are smaller.
void emu_launch(void (*entry)(), Buffer* buffers, int count, const u32* grid, const u32* size,
                bool checked, bool skewed, Report* out) {
  if (!stacks) stacks = (char*)mmap(0, STACK * MAX_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  kernel = entry, report = out, now = first_serial = 1;
  // Time starts again, so a fence of the last launch must not count for this one.
  memset(group_fence, 0, sizeof group_fence), memset(simd_fence, 0, sizeof simd_fence);
  regions.clear();
  for (int i = 0; i < count; i++) regions.push_back({buffers[i], DEVICE, {}});
  Dl_info mine, other;
  dladdr((void*)entry, &mine);
  size_t shared = 0;
  for (Global& g : globals) {
    if (!dladdr((void*)g.base, &other) || other.dli_fbase != mine.dli_fbase) continue;
    bool is_shared = in_writable_segment(g.base);
    const char* scope = strrchr(g.name, ':');
    regions.push_back({{scope ? scope + 1 : g.name, g.base, g.bytes, 1, is_shared, !is_shared, 0}, THREADGROUP, {}});
    shared += is_shared * g.bytes;
  }
  if (shared > 32768) return record("threadgroup memory of %zu bytes exceeds 32768", shared);
  for (Region& r : regions) if (checked && r.writable) r.cells.resize(r.bytes / r.itemsize);

  struct sigaction trap = {}, previous;
  trap.sa_sigaction = on_trap, trap.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGILL, &trap, &previous);
  u32 groups[3];
  for (int d = 0; d < 3; d++) groups[d] = (grid[d] + size[d] - 1) / size[d];
  for (u32 g = 0; g < groups[0] * groups[1] * groups[2] && !out->message[0]; g++) {
    u32 at[3] = {g % groups[0], g / groups[0] % groups[1], g / groups[0] / groups[1]}, dim[3];
    for (int d = 0; d < 3; d++) dim[d] = std::min(size[d], grid[d] - at[d] * size[d]);
    u32 n = dim[0] * dim[1] * dim[2];
    for (u32 t = 0; t < n; t++) {
      Fiber& f = fibers[t];
      u32 local[3] = {t % dim[0], t / dim[0] % dim[1], t / dim[0] / dim[1]};
      f.op = READY, f.index = t, f.serial = first_serial + t;
      f.id[0] = t % 32, f.id[1] = t / 32, f.id[2] = t, f.id[3] = (n + 31) / 32;
      for (int d = 0; d < 3; d++)
        f.id[4 + d] = local[d], f.id[7 + d] = at[d], f.id[10 + d] = dim[d],
        f.id[13 + d] = at[d] * size[d] + local[d], f.id[16 + d] = grid[d], f.id[19 + d] = groups[d];
      void** top = (void**)(stacks + (t + 1) * STACK - t % 32 * 320);  // staggered, to spread cache sets
      top[-2] = (void*)fiber_main;
      f.sp = top - 8;
    }
    for (Region& r : regions) if (r.space == THREADGROUP) std::fill(r.cells.begin(), r.cells.end(), Cell{});
    run_group(n, skewed);
    first_serial += n;
  }
  me = nullptr;
  sigaction(SIGILL, &previous, nullptr);
  for (int i = 0; i < count; i++) buffers[i].bytes_read = regions[i].bytes_read;
  for (Region& r : regions)
    for (size_t i = 0; r.space == DEVICE && !r.initialised && i < r.cells.size(); i++)
      if (!r.cells[i].write.serial) return record("element %zu of %s is never written", i, r.name);
}

// ---- Hooks called by -fsanitize=kernel-address and UBSan; no sanitizer runtime is linked ----
#define PC __builtin_return_address(0)
#define ACCESS(n)                                                         \
  void __asan_load##n##_noabort(uintptr_t a) { touch(a, n, false, PC); } \
  void __asan_store##n##_noabort(uintptr_t a) { touch(a, n, true, PC); }
ACCESS(1) ACCESS(2) ACCESS(4) ACCESS(8) ACCESS(16)
void __asan_loadN_noabort(uintptr_t a, size_t n) { touch(a, n, false, PC); }
void __asan_storeN_noabort(uintptr_t a, size_t n) { touch(a, n, true, PC); }
void* __asan_memset(void* to, int c, size_t n) { return touch(uintptr_t(to), n, true, PC), memset(to, c, n); }
void* __asan_memcpy(void* to, void* from, size_t n) {
  return touch(uintptr_t(from), n, false, PC), touch(uintptr_t(to), n, true, PC), memmove(to, from, n);
}
void* __asan_memmove(void* to, void* from, size_t n) __attribute__((alias("__asan_memcpy")));
void __asan_register_globals(Global* g, size_t n) { globals.insert(globals.end(), g, g + n); }
void __asan_unregister_globals() {}
void __asan_handle_no_return() {}
#define UB(name, what) void __ubsan_handle_##name##_abort() { fail(PC, "%s", what); }
UB(out_of_bounds, "array index out of bounds") UB(type_mismatch_v1, "misaligned access")
UB(add_overflow, "signed overflow") UB(sub_overflow, "signed overflow") UB(mul_overflow, "signed overflow")
UB(negate_overflow, "signed overflow") UB(divrem_overflow, "integer division by zero or overflow")

// float to bfloat, round to nearest even; libgcc has this only from version 13.
// The result travels in the low half of a float: a __bf16 here would call this again.
float __truncsfbf2(float x) {
  u32 b = std::bit_cast<u32>(x);
  return std::bit_cast<float>(x != x ? 0x7fc0u : (b + 0x7fff + (b >> 16 & 1)) >> 16);
}
}
