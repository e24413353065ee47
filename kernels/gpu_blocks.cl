// Copies of matrices in bf16, laid out as Hopper's tensor cores read them from local memory.
//
// A copy is made of blocks of BLOCK x BLOCK numbers, with zeros past the matrix's edges. Within a block's row, groups
// of 8 numbers change places according to the row, so that a column is spread over the banks.

typedef struct {
  int down, across;
  int slots;  // none means no copy
} Blocks;

INLINE global real *copy_at_step(constant Blocks *blocks, global real *first_slot, int step) {
  const offset slot_size = (offset)blocks->down * blocks->across * (BLOCK * BLOCK / 2);
  return first_slot + (blocks->slots > 1 ? (offset)((uint)step % blocks->slots) * slot_size : 0);
}

INLINE long copied_at(constant Blocks *blocks, uint row, uint column) {
  const uint block = row / BLOCK * blocks->across + column / BLOCK;
  return (long)block * (BLOCK * BLOCK) + (row % BLOCK * BLOCK + (column % BLOCK ^ row % 8 * 8));
}

// To the nearest bf16 numbers, with ties to even.
INLINE float4 rounded_run(float4 run) {
  const uint4 exact = as_uint4(run);
  return as_float4((exact + 0x7fff + (exact >> 16 & 1)) & 0xffff0000u);
}

INLINE uint bf16_pair(float low, float high) {
  const uint4 both = as_uint4(rounded_run((float4)(low, high, 0, 0)));
  uint pair = both.x >> 16 | both.y;
#if TENSOR_CORES
  __asm__("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

INLINE void write_copy(constant Matrix *m, constant Blocks *blocks, global real *copy, int row, int column, real4 run) {
  if (!inside(m, row, column, 0)) return;
  real kept[4];
  REPEAT(i, 4) kept[i] = inside(m, row, column, i) ? lane_of(run, i) : 0;
  *(global uint2 *)((global ushort *)copy + copied_at(blocks, row, column)) =
      (uint2)(bf16_pair(kept[0], kept[1]), bf16_pair(kept[2], kept[3]));
}

#if NVIDIA && WARPGROUPS
// The copy engine counts the bytes that it has delivered at a barrier in local memory, which then changes phase.
INLINE void expect_bytes(uint arrival, uint bytes) {
  __asm__ volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" : : "r"(arrival), "r"(bytes) : "memory");
}

INLINE void copy_block(uint to, global const ushort *from, uint arrival) {
  __asm__ volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   : : "r"(to), "l"(from), "n"(BLOCK * BLOCK * 2), "r"(arrival) : "memory");
}

// It gives up in the end, so that a copy that never arrives cannot hang the job.
INLINE bool await_bytes(uint arrival, uint phase) {
  uint arrived = 0;
  ROLLED for (uint tries = 0; !arrived && tries < 1 << 24; tries++)
    __asm__ volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(arrived) : "r"(arrival), "r"(phase) : "memory");
  return arrived;
}

// Tells the tensor cores where 16 of a block's terms lie. Distances are in units of 16 bytes.
INLINE ulong described(uint block, int part, bool along) {
  const ulong start = (block + part * (along ? 16 : 16 * BLOCK) * 2 & 0x3ffff) / 16;
  const ulong next_block = along ? 1 : BLOCK * BLOCK * 2 / 16, next_8_rows = 8 * BLOCK * 2 / 16, swizzled = 1;
  return start | next_block << 16 | next_8_rows << 32 | swizzled << 62;
}
#endif
