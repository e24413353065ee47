// The CPU's matmul for a left-hand matrix with many zeros, such as blank pixels or silent ReLUs.
//
// It takes one row at a time across several panels, and visits only that row's non-zero terms. They are
// added in the order of k, so the result is that of the dense matmul, and either may do any part of the work.

#define STRETCH 64  // terms: one bit of a mask each, and as many rows of `b` as stay in the L1 cache
#define BAND 144    // rows whose sums are kept from one stretch to the next
#define ROW_CYCLES 24  // what a row of a stretch costs besides its terms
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

typedef VECTOR(uint) bits;
typedef union {
  bits all;
  uint lane[WIDTH];
} BitLanes;

INLINE bits non_zero(global const real *a) {
  return JOIN(as_, VECTOR(uint))(JOIN(convert_, VECTOR(int))(load(a) != 0));
}

// A bit for each of `terms` neighbouring numbers.
INLINE ulong mask_along(global const real *a, int terms) {
  ulong mask = 0;
  for (int k = 0; k < terms; k += WIDTH) {
#if NATIVE && defined(__AVX512F__) && WIDTH == 16
    mask |= (ulong)__builtin_ia32_cmpps512_mask(load(a + k), (vec)0, 4 /* unequal */, 0xffff, 4 /* no rounding */) << k;
#elif NATIVE && defined(__AVX__) && WIDTH == 8 && !DOUBLE
    mask |= (ulong)(uint)__builtin_ia32_movmskps256(as_float8(non_zero(a + k))) << k;
#else
    const BitLanes found = {non_zero(a + k)};
    UNROLL for (int i = 0; i < WIDTH; i++) mask |= (ulong)(found.lane[i] & 1) << (k + i);
#endif
  }
  return mask & ~0UL >> (STRETCH - terms);
}

// The masks of WIDTH neighbouring rows, whose terms are `step` apart.
INLINE void masks_down(global const real *a, long step, int terms, ulong *masks) {
  BitLanes low = {(bits)0}, high = {(bits)0};
  int k = terms - 1;
  for (; k >= 32; k--) high.all += high.all - non_zero(a + k * step);
  for (; k >= 0; k--) low.all += low.all - non_zero(a + k * step);
  UNROLL for (int i = 0; i < WIDTH; i++) masks[i] = (ulong)high.lane[i] << 32 | low.lane[i];
}

INLINE void find_masks(const Product *p, long step, int row, int rows, int k, ulong *masks) {
  global const real *a = p->a + p->a_depths[k];
  const int terms = min(STRETCH, p->depth - k);
  if (step != 1) for (int r = 0; r < rows; r += WIDTH) masks_down(a + p->a_rows[row + r], step, terms, masks + r);
  else if (terms == STRETCH) for (int r = 0; r < rows; r++) masks[r] = mask_along(a + p->a_rows[row + r], STRETCH);
  else for (int r = 0; r < rows; r++) masks[r] = mask_along(a + p->a_rows[row + r], terms);
}

// Compares the cycles that the two matmuls would take, on a few stretches from all over `a`.
INLINE bool worth_skipping(const Product *p, long step, int rows, int vectors) {
  if (rows < 4) return true;  // too few to fill a dense tile
  const int stretches = max(1, p->depth / STRETCH), terms = min(STRETCH, p->depth);
  int found = 0;
  for (int i = 0; i < 8; i++) {
    global const real *a = p->a + p->a_rows[(2 * i + 1) * rows / 16] + p->a_depths[i * 5 % 8 * stretches / 8 * STRETCH];
    if (step == 1) found += popcount(mask_along(a, terms));
    else for (int k = 0; k < terms; k++) found += a[k * step] != 0;
  }
  return found * max(4.0f, 0.725f * vectors) + 8 * ROW_CYCLES < 4 * (terms + 3) * vectors;
}

typedef vec Sums[MOST_PANELS][PANEL];

// Adds the terms of `mask` to one row's sums. Only the last panel may have another stride.
INLINE void add_masked(Sums sums, const int vectors, ulong mask, global const real *a, long step,
                       global const real *const *b, long last_stride) {
  _Pragma("nounroll") for (; mask; mask &= mask - 1) {
    const long at = lowest_bit(mask);
    const vec x = (vec)a[at * step];
    FOR_SUMS {
      const long stride = i < LAST_PANEL ? PANEL_NUMBERS : last_stride;
      sums[i][v] = multiply_add(x, load(b[i] + at * stride + v * WIDTH), sums[i][v]);
    }
  }
}

// Adds one stretch to the sums of a band of rows.
INLINE void add_stretch(const Product *p, const int vectors, long step, int row, int rows, int k, const ulong *masks,
                        Sums *kept) {
  const long last_stride = p[LAST_PANEL].b_stride;
  global const real *b[MOST_PANELS], *a = p->a + p->a_depths[k];
  FOR_PANELS b[i] = p[i].b + k * p[i].b_stride;
  for (int r = 0; r < rows; r++) {
    Sums sums;
    FOR_SUMS sums[i][v] = kept[r][i][v];
    add_masked(sums, vectors, masks[r], a + p->a_rows[row + r], step, b, last_stride);
    FOR_SUMS kept[r][i][v] = sums[i][v];
  }
}

// The last stretch of a gradient, whose sums go from the registers into a step of the weights.
INLINE void step_stretch(const Product *p, const int vectors, bool spare, long step, int row, int rows, int k,
                         const ulong *masks, const Sums *kept) {
  const long last_stride = p[LAST_PANEL].b_stride, spacing = p->state_spacing;
  global const real *b[MOST_PANELS], *a = p->a + p->a_depths[k], *last_a = p->last_a;
  FOR_PANELS b[i] = p[i].b + k * p[i].b_stride;
  real factors[FACTORS];
  UNROLL for (int i = 0; i < FACTORS; i++) factors[i] = p->factors[i];
  Sums last_b;
  if (last_a) { FOR_SUMS last_b[i][v] = load(p[i].last_b + v * WIDTH); }
  for (int r = 0; r < rows; r++) {
    Sums sums;
    if (kept) { FOR_SUMS sums[i][v] = kept[r][i][v]; }
    else { FOR_SUMS sums[i][v] = (vec)0; }
    add_masked(sums, vectors, masks[r], a + p->a_rows[row + r], step, b, last_stride);
    if (last_a) { FOR_SUMS sums[i][v] = multiply_add((vec)last_a[row + r], last_b[i][v], sums[i][v]); }
    FOR_SUMS if (i * PANEL + v < vectors - 1 || !spare) {
      const long stride = i < LAST_PANEL ? PANEL_NUMBERS : (vectors - spare - i * PANEL) * WIDTH;
      step_weights(sums[i][v], p[i].out + (row + r) * stride + v * WIDTH, spacing, factors);
    }
  }
}

INLINE void sparse_band(const Product *p, const int vectors, bool spare, long step, int row, int rows, Sums *kept) {
  const bool steps = p->finish == OPTIMIZE, keeps = p->start || !steps || p->depth > STRETCH;
  for (int r = 0; keeps && r < rows; r++)
    FOR_SUMS kept[r][i][v] = p->start ? load(p[i].start + (row + r) * p[i].start_stride + v * WIDTH) : (vec)0;
  for (int k = 0; k < p->depth; k += STRETCH) {
    ulong masks[BAND];
    find_masks(p, step, row, rows, k, masks);
    if (!steps || k + STRETCH < p->depth) add_stretch(p, vectors, step, row, rows, k, masks, kept);
    else step_stretch(p, vectors, spare, step, row, rows, k, masks, keeps ? kept : 0);
  }
}

// `op` heads `op->columns` matmuls that share their `a`, a panel each. Does them all, or returns false.
static bool sparse_matmuls(const Memory *memory, global const Op *op, int step) {
  const int panels = op->columns, height = op[1].rows;
  const int vectors = (panels - 1) * PANEL + (op[panels].columns + WIDTH - 1) / WIDTH;
  Product p[MOST_PANELS];
  describe(p, memory, op + 1, step);
  const long a_step = p->a_depths[1] - p->a_depths[0];
  if (!worth_skipping(p, a_step, height, vectors) || (p->last_a && p->finish != OPTIMIZE)) return false;
  for (int i = 1; i < panels; i++) describe(p + i, memory, op + 1 + i, step);

  vec room[BAND * MOST_PANELS * PANEL];
  Sums *kept = (Sums *)room;
  for (int row = 0; row < height; row += BAND) {
    const int rows = min(BAND, height - row);
#define BAND_CASE(size) \
  case size: if (size <= MOST_PANELS * PANEL) sparse_band(p, size, vectors < size, a_step, row, rows, kept); break;
    // Each size costs compile time, so odd ones round up. Seven is the most whose loads hide in an FMA's latency.
    switch (PANEL == 4 && vectors == 7 ? 7 : vectors + vectors % 2) {
      BAND_CASE(4) BAND_CASE(6) BAND_CASE(8) BAND_CASE(10) BAND_CASE(12) BAND_CASE(14)
#if PANEL == 4
      BAND_CASE(7)
#endif
    }
    for (int i = 0; i < panels && p->finish != OPTIMIZE; i++)
      finish_tile(p + i, row, rows, min(PANEL, vectors - i * PANEL), room + i * PANEL, MOST_PANELS * PANEL);
  }
  return true;
}
