/* A copy that goes past the cache. An ordinary store first reads the line that it overwrites. */
#ifndef MMRT_STREAM_H
#define MMRT_STREAM_H

#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

static inline void mmrt_stream_copy(char *to, const char *from, size_t size) {
    enum { LINE = 64, VECTOR = sizeof(__m128i) };
    size_t done = -(uintptr_t)to % LINE < size ? -(uintptr_t)to % LINE : size;
    memcpy(to, from, done);
    for (; size - done >= LINE; done += LINE) {
#pragma GCC unroll 4
        for (int at = 0; at < LINE; at += VECTOR)
            _mm_stream_si128((__m128i *)(to + done + at), _mm_loadu_si128((const __m128i *)(from + done + at)));
    }
    memcpy(to + done, from + done, size - done);
    _mm_sfence();
}
#else
#define mmrt_stream_copy memcpy /* Arm's cores notice whole lines being written, and skip the read themselves */
#endif

#endif
