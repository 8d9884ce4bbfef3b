// Runs kernels under the sanitizers, in a process of its own. A block's threads are fibers, and
// each runs alone from one barrier to the next. Every buffer is a heap block of its exact size.
//
// A request on stdin is: the library's path; the order, blocks and arguments; and for each
// argument its bytes, then its buffer, the offset of element 0, and whether it is written.
// The reply is one byte, then the written buffers.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

struct Coordinate {
    unsigned x;
} threadIdx, blockIdx;

enum Order { FORWARD, REVERSE, SHUFFLED };
constexpr int THREADS = 256, STACK = 64 << 10, MOST_ARGUMENTS = 32;

using Context = void* [5];
static Context scheduler, fibers[THREADS];
static char stacks[THREADS][STACK];
static void* waits_at[THREADS];  // The barrier's address, or null once the thread has returned.
static void (*entry)(void**);
static void* arguments[MOST_ARGUMENTS];

[[noreturn]] static void fail(const char* message) {
    fprintf(stderr, "%s\n", message);
    _Exit(1);
}

// Unlike swapcontext and longjmp, the compiler's own jumps make no system call, and are not wrapped
// by AddressSanitizer, whose wrapper would wipe the red zones on the fiber's stack.
#define UNCHECKED __attribute__((noipa, no_sanitize("address")))

UNCHECKED static void resume(Context to) { __builtin_longjmp(to, 1); }

UNCHECKED static void jump(Context from, Context to) {
    if (!__builtin_setjmp(from)) resume(to);
}

UNCHECKED static void start(ucontext_t* fiber) {
    if (!__builtin_setjmp(scheduler)) setcontext(fiber);
}

static bool votes, last_votes;

extern "C" int __syncthreads_or(int vote) {
    votes |= vote != 0;
    waits_at[threadIdx.x] = __builtin_return_address(0);
    jump(fibers[threadIdx.x], scheduler);
    return last_votes;
}

static void run_threads() {
    for (;;) {
        waits_at[threadIdx.x] = nullptr;
        jump(fibers[threadIdx.x], scheduler);
        entry(arguments);
    }
}

static void arrange(long order, unsigned* turns, long count) {
    for (long at = 0; at < count; ++at) {
        const long other = order == SHUFFLED ? rand() % (at + 1) : at;
        turns[at] = turns[other];
        turns[other] = order == REVERSE ? count - 1 - at : at;
    }
}

static void run_block(long order) {
    unsigned turns[THREADS] = {};
    do {
        arrange(order, turns, THREADS);
        for (unsigned thread : turns) {
            threadIdx.x = thread;
            jump(scheduler, fibers[thread]);
        }
        for (void* barrier : waits_at)
            if (barrier != waits_at[0]) fail("divergent barrier: not every thread reached it");
        last_votes = votes;
        votes = false;
    } while (waits_at[0]);
}

static long read_number() {
    long number;
    if (fread(&number, sizeof number, 1, stdin) != 1) _Exit(0);
    return number;
}

static char* read_bytes(long size) {
    char* bytes = static_cast<char*>(malloc(size));
    if (long(fread(bytes, 1, size, stdin)) != size) _Exit(0);
    return bytes;
}

static void serve() {
    char* path = read_bytes(read_number());
    void* library = dlopen(path, RTLD_NOW);
    if (!library) fail(dlerror());
    entry = reinterpret_cast<void (*)(void**)>(dlsym(library, "entry"));
    const long order = read_number(), n_blocks = read_number(), n_arguments = read_number();
    struct { char* bytes; long size; bool is_written; } buffers[MOST_ARGUMENTS];
    for (int at = 0; at < n_arguments; ++at) {
        arguments[at] = read_bytes(read_number());
        auto& buffer = buffers[at] = {nullptr, read_number(), false};
        if (buffer.size < 0) continue;
        buffer.bytes = read_bytes(buffer.size);
        *static_cast<char**>(arguments[at]) = buffer.bytes + read_number();
        buffer.is_written = read_number();
    }

    srand(1);
    unsigned* blocks = static_cast<unsigned*>(calloc(n_blocks, sizeof(unsigned)));
    arrange(order, blocks, n_blocks);
    for (long at = 0; at < n_blocks; ++at) {
        blockIdx.x = blocks[at];
        run_block(order);
    }

    putchar(0);
    for (int at = 0; at < n_arguments; ++at) {
        if (buffers[at].is_written) fwrite(buffers[at].bytes, 1, buffers[at].size, stdout);
        free(buffers[at].bytes);
        free(arguments[at]);
    }
    fflush(stdout);
    free(blocks);
    free(path);
}

int main() {
    for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) {
        static ucontext_t fiber;
        getcontext(&fiber);
        fiber.uc_stack = {stacks[threadIdx.x], 0, STACK};
        makecontext(&fiber, run_threads, 0);
        start(&fiber);
    }
    for (;;) serve();
}
