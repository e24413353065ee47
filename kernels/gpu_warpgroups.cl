// One tile of a large matmul, from the operands' copies in bf16. The host repeats this file for each routine
// (see gpu_warpgroups.py).
//
// A tile is DOWN x ACROSS blocks, and takes its terms a block at a time, in TURNS turns. The copy engine fills
// BUFFERS buffers ahead, while each warp-group of 128 items multiplies one row of blocks. The sums then pass through
// local memory, so that the epilogue reads and writes whole rows.

#define WIDE_ROWS (DOWN * BLOCK)
#define WIDE_COLUMNS (ACROSS * BLOCK)
#define SUMS_PITCH (WIDE_COLUMNS + 8)
#define BLOCK_BYTES (BLOCK * BLOCK * 2)
#define BUFFER_BYTES ((DOWN + ACROSS) * BLOCK_BYTES)
#define BAND 16  // of rows of tiles, which are taken together so that their operands share the L2 cache
#define RUNS_A_PASS (FINISH == OPTIMIZE && STATES ? 8 : 16)
#define FETCH_AHEAD 12  // turns before the end at which the epilogue's inputs are called to the L2 cache

constant Blocks JOIN(NAME, _a) = A_BLOCKS, JOIN(NAME, _b) = B_BLOCKS;
constant Epilogue JOIN(NAME, _epilogue) = ENDING;
#define EPILOGUE (&JOIN(NAME, _epilogue))
#define IN_A(line, term) (a + copied_at(&JOIN(NAME, _a), A_ALONG ? line : term, A_ALONG ? term : line))
#define IN_B(line, term) (b + copied_at(&JOIN(NAME, _b), B_ALONG ? line : term, B_ALONG ? term : line))

LINKAGE void NAME(ROUTINE_PARAMETERS, MATMUL_OFFSETS) {
  const int item = this_item();
  const int band = job / (BAND * TILES_ACROSS), in_band = job % (BAND * TILES_ACROSS);
  const int band_rows = min(BAND, TILES_DOWN - band * BAND);
  const int top = (band * BAND + in_band % band_rows) * WIDE_ROWS, left = in_band / band_rows * WIDE_COLUMNS;
  global const ushort *a = (global ushort *)copy_at_step(&JOIN(NAME, _a), scratch + a_at, step);
  global const ushort *b = (global ushort *)copy_at_step(&JOIN(NAME, _b), scratch + b_at, step);
  global real *out = at_step(&EPILOGUE->out, arena + out_at, step);
  local real *tile = (local real *)room;

#if NVIDIA
  const uint buffers = ((uint)(size_t)room + 1023) & ~1023u, arrivals = buffers + BUFFERS * BUFFER_BYTES;
  if (item < BUFFERS) __asm__ volatile("mbarrier.init.shared.b64 [%0], 1;" : : "r"(arrivals + 8 * item) : "memory");
  __asm__ volatile("fence.proxy.async;" : : : "memory");  // the copy engine must see all earlier writes
  barrier(CLK_LOCAL_MEM_FENCE);
#define FILL(turn)                                                                                            \
  if (item == 0 && (turn) < TURNS) {                                                                          \
    const uint to = buffers + (uint)(turn) % BUFFERS * BUFFER_BYTES, arrival = arrivals + (uint)(turn) % BUFFERS * 8; \
    expect_bytes(arrival, BUFFER_BYTES);                                                                      \
    REPEAT(i, DOWN) copy_block(to + i * BLOCK_BYTES, IN_A(top + i * BLOCK, (turn) * BLOCK), arrival);         \
    REPEAT(i, ACROSS) copy_block(to + (DOWN + i) * BLOCK_BYTES, IN_B(left + i * BLOCK, (turn) * BLOCK), arrival); \
  }
  REPEAT(turn, BUFFERS - 1) FILL(turn)

  bool arrived = true;
  real sums[WIDE_COLUMNS / 2];
  REPEAT(i, WIDE_COLUMNS / 2) sums[i] = 0;
  ROLLED for (int turn = 0; turn < TURNS; turn++) {
    const uint buffer = buffers + (uint)turn % BUFFERS * BUFFER_BYTES;
    arrived = arrived && await_bytes(arrivals + (uint)turn % BUFFERS * 8, (uint)turn / BUFFERS % 2);
    __asm__ volatile("wgmma.fence.sync.aligned;" : : : "memory");
    REPEAT(part, BLOCK / 16)
      __asm__ volatile(INSTRUCTION
                       : SUM_REGISTERS
                       : "l"(described(buffer + item / 128 * BLOCK_BYTES, part, A_ALONG)),
                         "l"(described(buffer + DOWN * BLOCK_BYTES, part, B_ALONG))
                       : "memory");
    __asm__ volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
    __asm__ volatile("wgmma.wait_group.sync.aligned 1;" : : : "memory");  // the last turn's buffer is free
    barrier(CLK_LOCAL_MEM_FENCE);
    FILL(turn + BUFFERS - 1)
    if ((FINISH == OPTIMIZE || FINISH == SCALE) && turn == max(0, TURNS - FETCH_AHEAD))
      REPEAT(n, WIDE_ROWS * WIDE_COLUMNS / 32 / GROUP) {
        const int line = n * GROUP + item;
        call_to_cache(EPILOGUE, out, top + line / (WIDE_COLUMNS / 32), left + line % (WIDE_COLUMNS / 32) * 32);
      }
  }
  __asm__ volatile("wgmma.wait_group.sync.aligned 0;" : SUM_REGISTERS : : "memory");
  if (!arrived) __asm__ volatile("trap;");
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item < BUFFERS) __asm__ volatile("mbarrier.inval.shared.b64 [%0];" : : "r"(arrivals + 8 * item) : "memory");
  // A warp has 16 rows. Of each 8 columns, an item has a pair in two rows that are 8 apart.
  local real *own = tile + (item / WARP * 16 + item % WARP / 4) * SUMS_PITCH + item % 4 * 2;
  REPEAT(i, WIDE_COLUMNS / 4)
    *(local float2 *)(own + i % 2 * 8 * SUMS_PITCH + i / 2 * 8) = (float2)(sums[2 * i], sums[2 * i + 1]);
#else  // so that a CPU can test all the rest
  for (int index = item; index < WIDE_ROWS * WIDE_COLUMNS; index += GROUP) {
    const int row = index / WIDE_COLUMNS, column = index % WIDE_COLUMNS;
    real sum = 0;
    for (int term = 0; term < TURNS * BLOCK; term++)
      sum = fma(as_float((uint)*IN_A(top + row, term) << 16), as_float((uint)*IN_B(left + column, term) << 16), sum);
    tile[row * SUMS_PITCH + column] = sum;
  }
#endif
  barrier(CLK_LOCAL_MEM_FENCE);

  PLACE_EPILOGUE;
  ROLLED for (int first = 0; first < WIDE_ROWS * WIDE_COLUMNS / 4; first += RUNS_A_PASS * GROUP) {
#define PASS_ROW ((first + n * GROUP + item) / (WIDE_COLUMNS / 4))
#define PASS_COLUMN (item % (WIDE_COLUMNS / 4) * 4)
    Held held[RUNS_A_PASS];
    REPEAT(n, RUNS_A_PASS) hold(EPILOGUE, out, start, true, top + PASS_ROW, left + PASS_COLUMN, held[n]);
    REPEAT(n, RUNS_A_PASS) {
      const real4 run = *(local real4 *)(tile + PASS_ROW * SUMS_PITCH + PASS_COLUMN);
      finish_run(EPILOGUE, out, side, copy, factors, held[n], run, top + PASS_ROW, left + PASS_COLUMN);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}
