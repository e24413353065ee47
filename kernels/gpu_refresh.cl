// Rounds JOB_SIZE blocks of a matrix into its copy (see gpu_copies.py). Jobs past the last block do the next slot.

constant Matrix JOIN(NAME, _source) = SOURCE;
constant Blocks JOIN(NAME, _blocks) = BLOCKS;

LINKAGE void NAME(ROUTINE_PARAMETERS, offset source_at, offset copy_at) {
  constant Matrix *m = &JOIN(NAME, _source);
  constant Blocks *blocks = &JOIN(NAME, _blocks);
  const uint across = blocks->across / JOB_SIZE, slot = step + job / (blocks->down * across);
  global real *source = at_step(m, arena + source_at, slot), *copy = copy_at_step(blocks, scratch + copy_at, slot);
  const int item = this_item(), row_runs = JOB_SIZE * BLOCK / 4;
#define FOR_REFRESHED REPEAT(n, JOB_SIZE * BLOCK * BLOCK / 4 / GROUP)
#define REFRESHED                                                                  \
  (int)(job / across % blocks->down * BLOCK + (n * GROUP + item) / row_runs), \
      (int)(job % across * row_runs + (n * GROUP + item) % row_runs) * 4
  real4 runs[JOB_SIZE * BLOCK * BLOCK / 4 / GROUP];
  FOR_REFRESHED runs[n] = read_run(m, source, tables, REFRESHED);
  FOR_REFRESHED write_copy(m, blocks, copy, REFRESHED, runs[n]);
}
