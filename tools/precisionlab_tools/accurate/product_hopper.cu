// The matmul of split operands on Hopper. parts.py defines their layout, and product.py has the same sums in Triton.
//
// The kernel is persistent: a thread block stays on its multiprocessor and takes one 128 × 128 tile after another.
// It has three warpgroups of four warps. In the last, the producer, one thread copies operands into a ring of stages in
// shared memory. The other two, the consumers, multiply 64 rows each. Every stage has two barriers: `full` tells the
// consumers that its copy has arrived, and `empty` tells the producer that it may be overwritten.
//
// Thread blocks work in clusters of two, on tiles that lie one above the other and so need the same B. One fetches
// B's high part and the other its low part, and each multicasts what it fetches to both.
//
// At 8192³ on an H100 it runs no faster with A's high part in registers, with a larger BAND, or with four
// multiprocessors left idle so that the others all get equally many tiles.
//
// As in parts.py, a plain "block" is 64 consecutive values of k.

constexpr int TILE = 128;
constexpr int STAGES = 3;
constexpr int PAIR = 2;  // thread blocks in a cluster
constexpr int BAND = 4;  // pairs of tile rows that run side by side
constexpr unsigned PART_BYTES = TILE * 64 * 2;    // one block of one tile, high or low
constexpr unsigned STAGE_BYTES = 4 * PART_BYTES;  // A high, A low, B high, B low

#include "hopper.cuh"

// The 64 accumulator registers of a thread, as operands of an asm statement, and the instruction that names them.
#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ALL(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)
#define WGMMA "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 " \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
  "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "

// Starts d += a·b, or d = a·b if `add` is 0, on 64 × 128 outputs and 16 terms. It does not wait for the result.
__device__ __forceinline__ void multiply(float (&d)[64], unsigned long long a, unsigned long long b, int add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0; " WGMMA "%64, %65, add, 1, 1, 0, 0; }"
               : ALL(d) : "l"(a), "l"(b), "r"(add));
}

// Keeps the compiler from moving any use of `d` across this point, since it cannot see when the tensor core writes it.
__device__ __forceinline__ void fence_registers(float (&d)[64]) { asm volatile("" : ALL(d) :: "memory"); }

// Returns x × 2^exponent. It takes two steps, because the factor may lie outside float32's range.
__device__ float times_power_of_two(float x, int exponent) {
  exponent = min(max(exponent, -252), 254);
  return x * __int_as_float(((exponent >> 1) + 127) << 23) * __int_as_float((exponent - (exponent >> 1) + 127) << 23);
}

// Fills the contiguous (batches, m, n) result `c`, and adds a `bias` of n numbers to each row if BIASED.
// That and OFFSET are macros that product.py defines.
extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(PAIR, 1, 1)
product(const char* parts, const int* exponents, const float* bias, float* c, int batches, int m, int n, int blocks) {
  extern __shared__ char memory[];
  __shared__ unsigned long long barriers[2 * STAGES];
  // Addresses in shared memory. The swizzle needs the stages aligned to 1024 bytes, and a barrier takes 8.
  const unsigned stages = (__cvta_generic_to_shared(memory) + 1023) & ~1023u;
  const unsigned full = __cvta_generic_to_shared(barriers);
  const unsigned empty = full + 8 * STAGES;
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const int rank = blockIdx.x % PAIR;
  // The result's size, in tiles.
  const int rows = (m + TILE - 1) / TILE;
  const int columns = (n + TILE - 1) / TILE;
  const int pair_rows = (rows + PAIR - 1) / PAIR;
  const int cluster = blockIdx.x / PAIR;
  const int clusters = gridDim.x / PAIR;
  const int tile_pairs = batches * pair_rows * columns;
  Ring ring;
  set_up_barriers(full, empty);

  if (warpgroup == 2) {  // the producer
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");  // it hands its registers to the consumers
    if (threadIdx.x == 256)
      for (int index = cluster; index < tile_pairs; index += clusters) {
        Tile tile = tile_of(index, pair_rows, columns, rank);
        // With an odd number of rows of tiles, the spare thread block repeats the last one and stores nothing.
        const char* a = parts + size_t(tile.batch * rows + min(tile.row, rows - 1)) * blocks * 2 * PART_BYTES;
        const char* b =
            parts + (size_t(batches * rows + tile.batch * columns + tile.column) * blocks * 2 + rank) * PART_BYTES;
        for (int block = 0; block < blocks; block++, a += 2 * PART_BYTES, b += 2 * PART_BYTES, ring.advance()) {
          unsigned stage = stages + ring.stage * STAGE_BYTES;
          unsigned barrier = full + 8 * ring.stage;
          wait_for(empty + 8 * ring.stage, ring.phase ^ 1);
          expect<STAGE_BYTES>(barrier);
          fetch<2 * PART_BYTES>(stage, a, barrier);  // both parts of A
          fetch_for_both<PART_BYTES>(stage + (2 + rank) * PART_BYTES, b, barrier);  // one part of B
        }
      }
    __syncwarp();
    sync_cluster();  // a thread block's barriers must outlive its partner's last signal
  } else {  // a consumer
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    for (int index = cluster; index < tile_pairs; index += clusters) {
      float total[64] = {};       // high × high, promoted
      float correction[64] = {};  // low × high + high × low
      float block_sum[64];        // high × high, of one block
      unsigned previous_stage = 0;
      fence_registers(correction);
      for (int block = 0; block < blocks; block++, previous_stage = ring.stage, ring.advance()) {
        unsigned stage = stages + ring.stage * STAGE_BYTES;
        auto a_high = descriptor(stage + warpgroup * PART_BYTES / 2);
        auto a_low = a_high + PART_BYTES / 16;
        auto b_high = descriptor(stage + 2 * PART_BYTES);
        auto b_low = b_high + PART_BYTES / 16;
        wait_for(full + 8 * ring.stage, ring.phase);
        open_group();
        // Four steps of 16 terms make a block, and each moves a descriptor on by 2 × 16 bytes.
        for (int i = 0; i < 4; i++) multiply(block_sum, a_high + 2 * i, b_high + 2 * i, i);
        close_group();
        finish_groups<1>();  // waits for the previous block's corrections, after which its stage is free
        if (block) release(empty + 8 * previous_stage);
        open_group();
        for (int i = 0; i < 4; i++) multiply(correction, a_low + 2 * i, b_high + 2 * i, 1);
        for (int i = 0; i < 4; i++) multiply(correction, a_high + 2 * i, b_low + 2 * i, 1);
        close_group();
        finish_groups<1>();  // waits for block_sum. The corrections keep the tensor core busy while it is promoted.
        fence_registers(block_sum);
        for (int i = 0; i < 64; i++) total[i] += block_sum[i];
      }
      finish_groups<0>();
      fence_registers(correction);
      release(empty + 8 * previous_stage);

      // Add the correction, undo the scaling of each row and column, and store the tile.
      // A thread holds two neighbours out of every eight columns, in two rows that lie eight apart.
      Tile tile = tile_of(index, pair_rows, columns, rank);
      int top = tile.row * TILE + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
      int left = tile.column * TILE + threadIdx.x % 4 * 2;
#pragma unroll
      for (int lower = 0; lower < 2; lower++) {
        int row = top + 8 * lower;
        if (row >= m) continue;
        int row_exponent = exponents[tile.batch * rows * TILE + row] - 2 * OFFSET;
        float* out = c + (size_t(tile.batch) * m + row) * n;
#pragma unroll
        for (int j = 0; j < 16; j++) {
          int column = left + 8 * j;
          int i = 4 * j + 2 * lower;
          int2 column_exponents =
              __ldg((const int2*)(exponents + (batches * rows + tile.batch * columns) * TILE + column));
          // 0x1p-11f is 1 / LOW_SCALE.
          float2 pair = {
              times_power_of_two(fmaf(correction[i], 0x1p-11f, total[i]), row_exponent + column_exponents.x),
              times_power_of_two(fmaf(correction[i + 1], 0x1p-11f, total[i + 1]), row_exponent + column_exponents.y)};
          if (BIASED) {  // columns beyond the edge read the last bias, and are not stored
            pair.x += __ldg(bias + min(column, n - 1));
            pair.y += __ldg(bias + min(column + 1, n - 1));
          }
          if (n % 2 == 0) {  // then every pair is aligned, and can be stored at once
            if (column < n) __stcs((float2*)(out + column), pair);
          } else {
            if (column < n) out[column] = pair.x;
            if (column + 1 < n) out[column + 1] = pair.y;
          }
        }
      }
    }
    sync_cluster();
  }
}
