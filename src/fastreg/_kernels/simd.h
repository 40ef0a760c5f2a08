/* The vector type of the level being compiled, its primitives, prefetch and CPU detection.
 * simd.pxd documents each name. The algorithms are in Cython. */
#ifndef FASTREG_SIMD_H
#define FASTREG_SIMD_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define WIDTH 8
#define NATIVE(name) _mm512_##name
#elif defined(__AVX2__)
#include <immintrin.h>
#define WIDTH 4
#define NATIVE(name) _mm256_##name
#elif defined(__SSE2__)
#include <emmintrin.h>
#define WIDTH 2
#define NATIVE(name) _mm_##name
#else
#define WIDTH 2
#endif

#if defined(__FMA__) || defined(__aarch64__)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif

#if WIDTH == 8 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define PRIMITIVE static inline __attribute__((always_inline))
#define RETURN_PER_LANE(value) \
    vec lanes; \
    for (int i = 0; i < WIDTH; i++) lanes[i] = (value); \
    return lanes

typedef double vec __attribute__((vector_size(8 * WIDTH)));
typedef uint64_t vbits __attribute__((vector_size(8 * WIDTH)));

PRIMITIVE vec vsplat(double x) { return x - (vec){0}; }
PRIMITIVE vec vzero(void) { return (vec){0}; }
PRIMITIVE vec vload(const double *p) { vec v; memcpy(&v, p, sizeof v); return v; }
PRIMITIVE void vstore(double *p, vec v) { memcpy(p, &v, sizeof v); }
PRIMITIVE double vlane(vec v, int i) { return v[i]; }
PRIMITIVE double madd(double a, double b, double c) { return HAS_FMA ? fma(a, b, c) : a * b + c; }

PRIMITIVE vec vabs(vec v) { return (vec)((vbits)v & ~(vbits)vsplat(-0.0)); }
PRIMITIVE vec vif_less(vec a, vec b, vec if_true, vec if_false) {
    vbits less = (vbits)(a < b);
    return (vec)((less & (vbits)if_true) | (~less & (vbits)if_false));
}
PRIMITIVE vec vshift_left(vec v, int bits) { return (vec)((vbits)v << bits); }
PRIMITIVE vec vshift_right(vec v, int bits) { return (vec)((vbits)v >> bits); }
PRIMITIVE vec vor(vec a, vec b) { return (vec)((vbits)a | (vbits)b); }

#ifdef NATIVE
PRIMITIVE vec vmin(vec a, vec b) { return NATIVE(min_pd)(a, b); }
PRIMITIVE vec vmax(vec a, vec b) { return NATIVE(max_pd)(a, b); }
PRIMITIVE vec vsqrt(vec v) { return NATIVE(sqrt_pd)(v); }
#else
PRIMITIVE vec vmin(vec a, vec b) { return vif_less(a, b, a, b); }
PRIMITIVE vec vmax(vec a, vec b) { return vif_less(b, a, a, b); }
PRIMITIVE vec vsqrt(vec v) { RETURN_PER_LANE(sqrt(v[i])); }
#endif

#if WIDTH == 8
PRIMITIVE vec vloadf(const float *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
#elif WIDTH == 4
PRIMITIVE vec vloadf(const float *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
#else
PRIMITIVE vec vloadf(const float *p) { RETURN_PER_LANE(p[i]); }
#endif

#if WIDTH > 2
PRIMITIVE vec vfma(vec a, vec b, vec c) { return NATIVE(fmadd_pd)(a, b, c); }
PRIMITIVE vec vunpack_even(vec a, vec b) { return NATIVE(unpacklo_pd)(a, b); }
PRIMITIVE vec vunpack_odd(vec a, vec b) { return NATIVE(unpackhi_pd)(a, b); }

PRIMITIVE __m256d load_two_pairs(const double *a, const double *b) {
    return _mm256_insertf128_pd(_mm256_castpd128_pd256(_mm_loadu_pd(a)), _mm_loadu_pd(b), 1);
}
PRIMITIVE __m128 load_two_pairsf(const float *a, const float *b) {
    return _mm_loadh_pi(_mm_castsi128_ps(_mm_loadl_epi64((const void *)a)), (const void *)b);
}
#else
PRIMITIVE vec vfma(vec a, vec b, vec c) {
    return HAS_FMA ? (vec){fma(a[0], b[0], c[0]), fma(a[1], b[1], c[1])} : a * b + c;
}
PRIMITIVE vec vunpack_even(vec a, vec b) { return (vec){a[0], b[0]}; }
PRIMITIVE vec vunpack_odd(vec a, vec b) { return (vec){a[1], b[1]}; }
#endif

#if WIDTH == 8
PRIMITIVE vec vload_pairs(const double *p, const intptr_t *offsets) {
    return _mm512_insertf64x4(
        _mm512_castpd256_pd512(load_two_pairs(p + offsets[0], p + offsets[2])),
        load_two_pairs(p + offsets[4], p + offsets[6]), 1);
}
PRIMITIVE vec vload_pairsf(const float *p, const intptr_t *offsets) {
    return _mm512_cvtps_pd(_mm256_insertf128_ps(
        _mm256_castps128_ps256(load_two_pairsf(p + offsets[0], p + offsets[2])),
        load_two_pairsf(p + offsets[4], p + offsets[6]), 1));
}
PRIMITIVE __m256d reduce_to_256(vec v) {
    return _mm512_castpd512_pd256(v) + _mm512_extractf64x4_pd(v, 1);
}
#elif WIDTH == 4
PRIMITIVE vec vload_pairs(const double *p, const intptr_t *offsets) {
    return load_two_pairs(p + offsets[0], p + offsets[2]);
}
PRIMITIVE vec vload_pairsf(const float *p, const intptr_t *offsets) {
    return _mm256_cvtps_pd(load_two_pairsf(p + offsets[0], p + offsets[2]));
}
PRIMITIVE __m256d reduce_to_256(vec v) { return v; }
#else
PRIMITIVE vec vload_pairs(const double *p, const intptr_t *offsets) {
    return vload(p + offsets[0]);
}
PRIMITIVE vec vload_pairsf(const float *p, const intptr_t *offsets) {
    return vloadf(p + offsets[0]);
}
#endif

#if WIDTH > 2
PRIMITIVE double vsum(vec v) {
    __m256d reduced = reduce_to_256(v);
    __m128d half = _mm256_castpd256_pd128(reduced) + _mm256_extractf128_pd(reduced, 1);
    return half[0] + half[1];
}
PRIMITIVE void vadd_sums(double *p, vec a, vec b, vec c, vec d) {
    __m256d ab = reduce_to_256(vunpack_even(a, b) + vunpack_odd(a, b));
    __m256d cd = reduce_to_256(vunpack_even(c, d) + vunpack_odd(c, d));
    __m256d sums = _mm256_blend_pd(ab, cd, 12) + _mm256_permute2f128_pd(ab, cd, 33);
    _mm256_storeu_pd(p, _mm256_loadu_pd(p) + sums);
}
#else
PRIMITIVE double vsum(vec v) { return v[0] + v[1]; }
PRIMITIVE void vadd_sums(double *p, vec a, vec b, vec c, vec d) {
    vstore(p, vload(p) + (vunpack_even(a, b) + vunpack_odd(a, b)));
    vstore(p + 2, vload(p + 2) + (vunpack_even(c, d) + vunpack_odd(c, d)));
}
#endif

#define prefetch(p) __builtin_prefetch((p), 0, 3)
#define prefetch_l2(p) __builtin_prefetch((p), 0, 2)

#if defined(__x86_64__)
#define CPU_HAS(feature) __builtin_cpu_supports(feature)
#else
#define CPU_HAS(feature) 0
#endif
#define cpu_has_avx2() (CPU_HAS("avx2") && CPU_HAS("fma") && CPU_HAS("bmi") && CPU_HAS("bmi2"))
#define cpu_has_avx512() \
    (cpu_has_avx2() && CPU_HAS("avx512f") && CPU_HAS("avx512bw") && CPU_HAS("avx512cd") && \
     CPU_HAS("avx512dq") && CPU_HAS("avx512vl"))

#endif
