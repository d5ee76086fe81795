// What a kernel is specialised on. The values come from `Variant` in backends/cuda/variants.py.
#pragma once

using uint32_t = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr bool BF16 = DS_BF16;
constexpr int DIM = DS_DIM;                // the head size, rounded up to one that has kernels
constexpr int WARPGROUPS = DS_WARPGROUPS;  // that compute; one more loads
constexpr int STEP = DS_STEP;              // columns that stream past the resident rows at a time
constexpr bool FUSED = DS_FUSED;           // the kernel gives dQ, dK and dV at once
constexpr bool SOFTCAP = DS_SOFTCAP;
constexpr bool ALIBI = DS_ALIBI;
constexpr bool DROPOUT = DS_DROPOUT;
constexpr bool LAYOUT = DS_LAYOUT;

constexpr int PANEL = 64;      // elements in the 128 bytes that the swizzle spans
constexpr int SLAB_ROWS = 64;  // rows of one warpgroup
constexpr int WARP_ROWS = 16;
constexpr int PANELS = (DIM + PANEL - 1) / PANEL;  // products leave out the unused half of the last
constexpr int WARPS = 4 * WARPGROUPS;
constexpr int THREADS = 128 * (WARPGROUPS + 1);

// Tiles may fill this much; barriers and small records take the rest.
constexpr int TILE_BYTES = 224 * 1024;

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
#define INFINITY __int_as_float(0x7f800000)
