// Runs a grid on one host thread. Each CUDA thread is a coroutine, so barriers and shuffles really
// wait. Kernels are built with a call before each load and store, which checks its address.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "cuda.h"

namespace {
const unsigned MOST_THREADS = 1024, STACK = 1 << 16;
struct Thread {
    jmp_buf place;
    bool is_done;
    unsigned waits_for;  // the members of a shuffle
    bool is_at_barrier;
    unsigned gap;
    unsigned long long sent, received;
} threads[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK];
jmp_buf scheduler;
unsigned started;

struct Range {
    char *start, *end;
    bool holds(char *at, long size) const { return start <= at && at + size <= end; }
} argument, image, recent[64];
std::map<char *, std::pair<char *, int>> allocations;  // start: end and device
int current_device;
void (*entry)(void *);
const char *failure;

void pause() {
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(threads[thread].place, 1);
}

void serve() {
    for (;;) {
        pause();
        entry(argument.start);
        threads[threadIdx.x].is_done = true;
    }
}

void start_thread() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[started], 0, STACK};
    makecontext(&context, serve, 0);
    threadIdx.x = started++;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void fail(const char *reason) {
    failure = reason;
    _longjmp(scheduler, 1);
}

// Whether the address is in device memory. It fails unless a kernel may use it.
bool check(char *at, long size) {
    Range &cached = recent[(unsigned long)at >> 6 & 63];
    const Range stack = {stacks[threadIdx.x], stacks[threadIdx.x] + STACK};
    if (cached.holds(at, size) && cached.start) return true;
    if (stack.holds(at, size) || argument.holds(at, size) || image.holds(at, size)) return false;
    for (Index *index : {&threadIdx, &blockIdx, &blockDim, &gridDim}) {
        if (at == (char *)index) return false;
    }
    auto found = allocations.upper_bound(at);
    if (found == allocations.begin()) fail("illegal address");
    --found;
    cached = {found->first, found->second.first};
    if (!cached.holds(at, size)) fail("illegal address");
    if (found->second.second != current_device) fail("address on another device");
    return true;
}

// What a launch asks of device memory, which a GPU serves in sectors of 32 bytes.
struct Meter {
    long accesses = 0, longest = 0, requested = 0;
    std::set<std::pair<bool, unsigned long>> touched;
    // The threads of a warp make one request together: the same instruction, for the same time.
    std::set<std::tuple<unsigned, void *, long, unsigned long>> requests;
    std::map<std::pair<unsigned, void *>, long> times;
    long of_thread[MOST_THREADS] = {};

    void note(char *at, long size, bool is_store, void *instruction) {
        const long time = times[{threadIdx.x, instruction}]++;
        ++accesses, longest = std::max(longest, ++of_thread[threadIdx.x]);
        const unsigned long start = (unsigned long)at;
        for (auto sector = start / 32; sector <= (start + size - 1) / 32; ++sector) {
            touched.insert({is_store, sector});
            requests.insert({threadIdx.x / 32, instruction, time, sector});
        }
    }

    void end_block() {
        requested += requests.size();
        requests.clear(), times.clear();
        std::fill_n(of_thread, MOST_THREADS, 0);
    }
} *meter;

void access(char *at, long size, long alignment, bool is_store, void *instruction) {
    if (!check(at, size)) return;
    if ((unsigned long)at % alignment) fail("misaligned address");
    if (meter) meter->note(at, size, is_store, instruction);
}

// Lets the threads of a shuffle go on if all of them have arrived.
void try_shuffle(unsigned thread) {
    Thread *warp = threads + thread / 32 * 32;
    const unsigned members = threads[thread].waits_for;
    for (unsigned lane = 0; lane < 32; ++lane) {
        if (members >> lane & 1 && warp[lane].waits_for != members) return;
    }
    for (unsigned lane = 0; lane < 32; ++lane) {
        if (members >> lane & 1) warp[lane].received = warp[lane ^ warp[lane].gap].sent;
        if (members >> lane & 1) warp[lane].waits_for = 0;
    }
}

void run_block() {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) threads[thread].is_done = false;
    for (unsigned done = 0, at_barrier = 0; done < blockDim.x;) {
        bool has_moved = false;
        // Backwards, so that code which counts on the order of threads goes wrong.
        for (unsigned at = blockDim.x; at--;) {
            Thread &thread = threads[at];
            if (thread.is_done || thread.waits_for || thread.is_at_barrier) continue;
            resume(at);
            if (failure) return;
            has_moved = true, done += thread.is_done, at_barrier += thread.is_at_barrier;
            if (thread.waits_for) try_shuffle(at);
        }
        if (at_barrier == blockDim.x) {
            while (at_barrier) threads[--at_barrier].is_at_barrier = false;
        } else if (!has_moved) {
            failure = "deadlock: not every thread reaches a barrier or a shuffle";
            return;
        }
    }
}
}  // namespace

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads() {
    threads[threadIdx.x].is_at_barrier = true;
    pause();
}

unsigned long long shuffle(unsigned members, unsigned long long bits, unsigned gap) {
    Thread &thread = threads[threadIdx.x];
    const unsigned lane = threadIdx.x % 32;
    if (gap > 31 || !(members >> lane & members >> (lane ^ gap) & 1)) fail("bad shuffle mask");
    thread.waits_for = members, thread.sent = bits, thread.gap = gap;
    pause();
    return thread.received;
}

#ifdef __aarch64__
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif
unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, Half(x)); }
float from_half(unsigned short bits) { return __builtin_bit_cast(Half, bits); }

#define CALLER __builtin_return_address(0)
#define ACCESS(size) \
    void __asan_load##size##_noabort(char *at) { access(at, size, size, false, CALLER); } \
    void __asan_store##size##_noabort(char *at) { access(at, size, size, true, CALLER); }
ACCESS(1) ACCESS(2) ACCESS(4) ACCESS(8) ACCESS(16)
void __asan_loadN_noabort(char *at, long size) { access(at, size, 1, false, CALLER); }
void __asan_storeN_noabort(char *at, long size) { access(at, size, 1, true, CALLER); }

void allocated(char *start, long size, int device) { allocations[start] = {start + size, device}; }
void freed(char *start) { allocations.erase(start); }

int device_of(char *start, long size) {
    auto found = allocations.upper_bound(start);
    if (found == allocations.begin() || start + size > (--found)->second.first) return -1;
    return found->second.second;
}

// Unless `costs` is null, it gets the four of `stand_in.COSTS`.
const char *launch(void (*enter)(void *), Range *own, char *words, int bytes, int blocks, int size,
                   int device, long *costs) {
    entry = enter, image = *own, argument = {words, words + bytes}, current_device = device;
    gridDim.x = blocks, blockDim.x = size, failure = nullptr;
    for (Range &range : recent) range = {};
    while (started < blockDim.x) start_thread();
    meter = costs ? new Meter : nullptr;
    for (blockIdx.x = blocks; blockIdx.x-- && !failure;) {
        run_block();
        if (meter) meter->end_block();
    }
    if (meter) {
        costs[0] = meter->touched.size() * 32, costs[1] = meter->requested * 32;
        costs[2] = meter->accesses, costs[3] = meter->longest;
        delete meter;
    }
    if (failure) {  // the coroutines are stuck halfway
        for (Thread &thread : threads) thread = {};
        started = 0;
    }
    return failure;
}
}
