// Finds the non-zero terms of a matmul's left-hand matrix, and judges whether skipping the others pays.

#define STRETCH 64               // terms: one bit of a mask each, and as many rows of `b` as stay in the L1 cache
#define MOST_JOINT (PANEL / 2)   // rows whose sums fit the registers together
#define ROW_CYCLES (12 * PANEL)  // what a row of a stretch costs besides its terms
#define UNDECIDED -1             // in place of a result of `best_joint`

// A bit for each of `terms` neighbouring numbers.
INLINE ulong mask_along(global const real *a, int terms) {
  ulong mask = 0;
  UNROLL for (int k = 0; k < STRETCH; k += WIDTH) if (k < terms) mask |= non_zero_lanes(load(a + k)) << k;
  return mask & ~0UL >> (STRETCH - terms);
}

// The masks of WIDTH neighbouring rows, whose terms are `step` apart.
INLINE void masks_down(global const real *a, long step, int terms, ulong *masks) {
  BitLanes low = {(bits)0}, high = {(bits)0};
  bits bit = (bits)1;
  for (int k = 0; k < min(terms, 32); k++, bit += bit) low.all |= bit & non_zero(load(a + k * step));
  bit = (bits)1;
  for (int k = 32; k < terms; k++, bit += bit) high.all |= bit & non_zero(load(a + k * step));
  UNROLL for (int i = 0; i < WIDTH; i++) masks[i] = (ulong)high.lane[i] << 32 | low.lane[i];
}

// Each of eight probes takes another eighth of the terms. Steps of five keep them off the matrix's diagonal.
INLINE int probed_stretch(int probe, int stretches) { return probe * 5 % 8 * stretches / 8; }

// How many rows to take at once, or 0 for the dense matmul: whichever would take the fewest cycles on a few
// stretches from all over `a`. Two rows visit each other's terms too, but share the loads and the loop's end.
INLINE int best_joint(const Product *p, long step, int rows, int vectors) {
  if (rows < 4) return 1;  // too few to fill a dense tile
  const int stretches = max(1, p->depth / STRETCH), terms = min(STRETCH, p->depth);
  int apart = 0, together = 0;
  ROLLED for (int i = 0; i < 8; i++) {
    global const real *a = p->a + p->a_depths[probed_stretch(i, stretches) * STRETCH];
    global const int *pair = p->a_rows + (2 * i + 1) * (rows - 1) / 16;
    ulong masks[2] = {0, 0};
    ROLLED for (int j = 0; j < 2; j++)
      if (step == 1) masks[j] = mask_along(a + pair[j], terms);
      else SCALAR for (long k = 0; k < terms; k++) masks[j] |= (ulong)(a[pair[j] + k * step] != 0) << k;
    apart += popcount(masks[0]) + popcount(masks[1]), together += popcount(masks[0] | masks[1]);
  }
  const float dense = 8 * (terms + 3) * vectors, singly = apart * max(4.0f, 0.725f * vectors) + 16 * ROW_CYCLES;
  const float paired = MOST_JOINT > 1 ? together * (1.1f * vectors + 1) + 8 * ROW_CYCLES : INFINITY;
  return dense <= min(singly, paired) ? 0 : singly < paired ? 1 : 2;
}

#define BAND 144  // rows whose sums are kept from one stretch to the next; even

typedef vec Sums[MOST_PANELS * PANEL];

typedef struct {
  int row, rows, vectors;
  long step;          // from one term of `a` to the next
  ulong masks[BAND];  // each row's non-zero terms, in the stretch at hand
} Band;

APART void find_masks(const Product *p, Band *band, int k) {
  global const real *a = p->a + p->a_depths[k];
  global const int *a_rows = p->a_rows + band->row;
  const int terms = min(STRETCH, p->depth - k), rows = band->rows;
  ulong *masks = band->masks;
  if (band->step != 1) ROLLED for (int r = 0; r < rows; r += WIDTH) masks_down(a + a_rows[r], band->step, terms, masks + r);
  else if (terms == STRETCH) ROLLED for (int r = 0; r < rows; r++) masks[r] = mask_along(a + a_rows[r], STRETCH);
  else ROLLED for (int r = 0; r < rows; r++) masks[r] = mask_along(a + a_rows[r], terms);
}
