// The CPU's matmul for a left-hand matrix with many zeros, such as blank pixels or silent ReLUs.
//
// It takes a row or two at a time across several panels, and visits only their non-zero terms. Those are
// added in the order of k, so the result is that of the dense matmul, and either may do any part of the work.

#define BAND 144  // rows whose sums are kept from one stretch to the next; even
#define PANEL_NUMBERS (PANEL * WIDTH)

// `vectors` is a constant. With `spare`, the last of them lies past the last panel, and its sums are dropped.
#define LAST_PANEL ((vectors - 1) / PANEL)
#define FOR_PANELS UNROLL for (int i = 0; i < MOST_PANELS; i++) if (i <= LAST_PANEL)
#define FOR_SUMS FOR_PANELS UNROLL for (int v = 0; v < PANEL; v++) if (i * PANEL + v < vectors)

#if NATIVE
#define lowest_bit __builtin_ctzl
#else
#define lowest_bit(mask) popcount(~(mask) & ((mask) - 1))
#endif

typedef vec Sums[MOST_PANELS][PANEL];

// `joint` rows, a constant, go through their terms together. One that lies past the band repeats the last.
#define FOR_JOINT UNROLL for (int j = 0; j < 2; j++) if (j < joint)
#define JOINT_ROW min(r + j, rows - 1L)

// Adds the terms of `mask` to the rows' sums. Only the last panel may have another stride.
INLINE void add_masked(Sums *sums, const int joint, const int vectors, ulong mask, global const real *const *a,
                       long step, global const real *const *b, long last_stride) {
  _Pragma("nounroll") for (; mask; mask &= mask - 1) {
    const long at = lowest_bit(mask);
    vec x[2];
    FOR_JOINT x[j] = (vec)a[j][at * step];
    FOR_SUMS {
      vec term = load(b[i] + at * (i < LAST_PANEL ? PANEL_NUMBERS : last_stride) + v * WIDTH);
      if (joint > 1) pin_vector(term);
      FOR_JOINT sums[j][i][v] = multiply_add(x[j], term, sums[j][i][v]);
    }
  }
}

// Adds one stretch to the sums of a band of rows.
INLINE void add_stretch(const Product *p, const int joint, const int vectors, long step, int row, int rows, int k,
                        const ulong *masks, Sums *kept) {
  const long last_stride = p[LAST_PANEL].b_stride;
  global const real *b[MOST_PANELS], *a = p->a + p->a_depths[k], *starts[2];
  FOR_PANELS b[i] = p[i].b + k * p[i].b_stride;
  global const int *a_rows = p->a_rows + row;
  for (long r = 0; r < rows; r += joint) {
    ulong mask = 0;
    FOR_JOINT mask |= masks[JOINT_ROW], starts[j] = a + a_rows[JOINT_ROW];
    if (!mask) continue;
    Sums sums[2];
    FOR_JOINT FOR_SUMS sums[j][i][v] = kept[r + j][i][v];
    add_masked(sums, joint, vectors, mask, starts, step, b, last_stride);
    FOR_JOINT FOR_SUMS kept[r + j][i][v] = sums[j][i][v];
  }
}

// The last stretch of a gradient, whose sums go from the registers into a step of the weights.
// With a last term, it also adds that term's column times the new weights to `shift`.
INLINE void step_stretch(const Product *p, const int joint, const int vectors, bool spare, long step, int row,
                         int rows, int k, const ulong *masks, const Sums *kept, Sums shift) {
  const long last_stride = p[LAST_PANEL].b_stride, spacing = p->state_spacing;
  const long last_width = (vectors - spare - LAST_PANEL * PANEL) * WIDTH;
  global const real *b[MOST_PANELS], *last_b[MOST_PANELS], *a = p->a + p->a_depths[k], *last_a = p->last_a, *starts[2];
  global const int *a_rows = p->a_rows + row;
  global real *out[MOST_PANELS];
  FOR_PANELS b[i] = p[i].b + k * p[i].b_stride, out[i] = p[i].out, last_b[i] = p[i].last_b;
  real factors[FACTORS];
  UNROLL for (int i = 0; i < FACTORS; i++) factors[i] = p->factors[i];
  Sums shifted;
  FOR_SUMS shifted[i][v] = shift[i][v];
  for (long r = 0; r < rows; r += joint) {
    ulong mask = 0;
    FOR_JOINT mask |= masks[JOINT_ROW], starts[j] = a + a_rows[JOINT_ROW];
    Sums sums[2];
    if (kept) { FOR_JOINT FOR_SUMS sums[j][i][v] = kept[r + j][i][v]; }
    else { FOR_JOINT FOR_SUMS sums[j][i][v] = (vec)0; }
    add_masked(sums, joint, vectors, mask, starts, step, b, last_stride);
    FOR_JOINT if (!j || r + j < rows) {
      const long at = row + r + j;
      const vec last = (vec)(last_a ? last_a[at] : 0);
      if (last_a) { FOR_SUMS sums[j][i][v] = multiply_add(last, load(last_b[i] + v * WIDTH), sums[j][i][v]); }
      FOR_SUMS if (i * PANEL + v < vectors - 1 || !spare) {
        global real *weights = out[i] + at * (i < LAST_PANEL ? PANEL_NUMBERS : last_width) + v * WIDTH;
        sums[j][i][v] = step_weights(sums[j][i][v], weights, spacing, factors);
      }
      if (last_a) { FOR_SUMS shifted[i][v] = multiply_add(last, sums[j][i][v], shifted[i][v]); }
    }
  }
  FOR_SUMS shift[i][v] = shifted[i][v];
}

INLINE void sparse_band(const Product *p, const int joint, const int vectors, bool spare, long step, int row,
                        int rows, Sums *kept, Sums shift) {
  const bool steps = p->finish == OPTIMIZE, keeps = p->start || !steps || p->depth > STRETCH;
  for (int r = 0; keeps && r < rows; r++)
    FOR_SUMS kept[r][i][v] = p->start ? load(p[i].start + (row + r) * p[i].start_stride + v * WIDTH) : (vec)0;
  for (int k = 0; k < p->depth; k += STRETCH) {
    ulong masks[BAND];
    find_masks(p, step, row, rows, k, masks);
    if (!steps || k + STRETCH < p->depth) add_stretch(p, joint, vectors, step, row, rows, k, masks, kept);
    else step_stretch(p, joint, vectors, spare, step, row, rows, k, masks, keeps ? kept : 0, shift);
  }
}

// Each size costs compile time, so odd ones round up. Seven is the most whose loads hide in an FMA's latency.
#if PANEL == 4
#define BAND_SIZE(vectors) (vectors == 7 ? 7 : vectors + vectors % 2)
#define BANDS(X) X(1, 4) X(1, 6) X(1, 7) X(1, 8) X(2, 4) X(2, 6) X(2, 7) X(2, 8)
#else
#define BAND_SIZE(vectors) (vectors + vectors % 2)
#define BANDS(X) X(1, 4) X(1, 6) X(1, 8) X(1, 10) X(1, 12) X(1, 14)
#endif
#define BAND_FUNCTION(joint, size) \
  APART void band_##joint##_##size(const Product *p, bool spare, long step, int row, int rows, Sums *kept, \
                                   Sums shift) { \
    sparse_band(p, joint, size, spare, step, row, rows, kept, shift); \
  }
BANDS(BAND_FUNCTION)

// Does the matmuls that a Sparse record heads, and perhaps those of the next. Returns how many lines it has done.
APART int sparse_matmuls(const Memory *memory, global const Line *head, int step, char *joint) {
#define MATMUL_AT(line) RECORD_OF(Matmul, head + (line))
  RECORD(Sparse) op = RECORD_OF(Sparse, head);
  const int panels = op->panels, height = MATMUL_AT(1)->rows;
  const int vectors = (panels - 1) * PANEL + (MATMUL_AT(panels)->columns + WIDTH - 1) / WIDTH;
  Product p[MOST_PANELS];
  describe(p, memory, MATMUL_AT(1), step);
  const long a_step = p->a_depths[1] - p->a_depths[0];
  if (*joint == UNDECIDED) *joint = best_joint(p, a_step, height, vectors);
  if (!*joint || (p->last_a && p->finish != OPTIMIZE)) return 0;
  for (int i = 1; i < panels; i++) describe(p + i, memory, MATMUL_AT(1 + i), step);

#define SHIFT_AT(v, operand) (locate(memory, MATMUL_AT(panels + 2 + v / PANEL)->operand, step) + v % PANEL * WIDTH)
  Sums shift = {{(vec)0}};
  for (int v = 0; v < vectors && op->fuses_next; v++) shift[v / PANEL][v % PANEL] = load(SHIFT_AT(v, start));

  vec room[BAND * MOST_PANELS * PANEL];
  Sums *kept = (Sums *)room;
  for (int row = 0; row < height; row += BAND) {
    const int rows = min(BAND, height - row);
#define BAND_CASE(joint, size) \
  case 2 * size + joint - 1: band_##joint##_##size(p, vectors < size, a_step, row, rows, kept, shift); break;
    switch (2 * BAND_SIZE(vectors) + *joint - 1) { BANDS(BAND_CASE) }
    for (int i = 0; i < panels && p->finish != OPTIMIZE; i++)
      finish_tile(p + i, row, rows, min(PANEL, vectors - i * PANEL), room + i * PANEL, MOST_PANELS * PANEL);
  }
  for (int v = 0; v < vectors && op->fuses_next; v++) store(SHIFT_AT(v, ending.out), shift[v / PANEL][v % PANEL]);
  return op->fuses_next ? 2 * panels + 1 : panels;
}
