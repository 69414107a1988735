// Measures what an x86 machine's cores can do together: read memory, and multiply in f32, in bf16 and in 8 bits,
// and on AMX tiles if it has them.
//
//   cc -O2 -march=native -fopenmp bench/limits.c -o limits && ./limits

#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __AVX512BW__
#define OP(name) _mm512_##name
typedef __m512i Ints;
typedef __m512 Floats;
#else
#define OP(name) _mm256_##name
typedef __m256i Ints;
typedef __m256 Floats;
#endif

// Keeps a value in a register, and hides from the compiler what it is.
#define OPAQUE(value) __asm__ volatile("" : "+v"(value))
#define EACH(count) _Pragma("GCC unroll 12") for (int i = 0; i < count; i++)

enum { BYTES = 1 << 30, STREAMS = 4, CHAINS = 12, TURNS = 10 * 1000 * 1000, TRIES = 9 };
static char *memory;

// Each returns the bytes or operations that one thread got through.
static double read_memory(void) {
    size_t len = BYTES / omp_get_num_threads() / STREAMS / sizeof(Ints);
    const Ints *own = (Ints *)memory + omp_get_thread_num() * STREAMS * len;
    for (size_t at = 0; at < len; at++) EACH(STREAMS) {
        Ints value = own[i * len + at];
        __builtin_prefetch(&own[i * len + at + 16], 0, 2);
        OPAQUE(value);
    }
    return STREAMS * len * sizeof(Ints);
}

static double multiply_floats(void) {
    Floats sums[CHAINS] = {0}, x = {0};
    OPAQUE(x);
    for (int turn = 0; turn < TURNS; turn++) EACH(CHAINS) {
        sums[i] = OP(fmadd_ps)(x, x, sums[i]);
        OPAQUE(sums[i]);
    }
    return 2.0 * TURNS * CHAINS * sizeof(Floats) / sizeof(float);
}

#ifdef __AVX512BF16__
static double multiply_pairs(void) {
    Ints sums[CHAINS] = {0}, x = {0};
    for (int turn = 0; turn < TURNS; turn++) EACH(CHAINS) __asm__ volatile("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(x));
    return 2.0 * TURNS * CHAINS * sizeof(Ints) / 2;
}
#endif

static double multiply_bytes(void) {
    Ints sums[CHAINS] = {0}, x = {0};
    for (int turn = 0; turn < TURNS; turn++) EACH(CHAINS) {
#ifdef __AVX512VNNI__
        __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(x));
#else
        Ints pairs;
        __asm__ volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sums[i]), "=&v"(pairs) : "v"(x));
#endif
    }
    return 2.0 * TURNS * CHAINS * sizeof(Ints);
}

#ifdef __AMX_BF16__
static double multiply_tiles(void) {
    unsigned char shapes[64] = {1};
    EACH(8) shapes[16 + 2 * i] = 64, shapes[48 + i] = 16;
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
    for (int turn = 0; turn < TURNS / 10; turn++) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    return 2.0 * (TURNS / 10) * 4 * 16 * 16 * 32;
}
#endif

static void report(const char *unit, double (*work)(void)) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        double start = omp_get_wtime(), done = 0;
#pragma omp parallel reduction(+ : done)
        done += work();
        double rate = done / (omp_get_wtime() - start);
        if (rate > best) best = rate;
    }
    printf("%.1f %s\n", best / 1e9, unit);
}

int main(void) {
    memory = aligned_alloc(2 << 20, BYTES);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    printf("%d threads\n", omp_get_max_threads());
    report("GB/s read", read_memory);
    report("GFLOP/s in f32", multiply_floats);
#ifdef __AVX512BF16__
    report("GFLOP/s in bf16", multiply_pairs);
#endif
    report("GOP/s in 8 bits", multiply_bytes);
#ifdef __AMX_BF16__
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    if (syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0) report("GFLOP/s in bf16 on tiles", multiply_tiles);
#endif
}
