// The CPU's work on rows of samples: gathering, transposing and scoring them.

// `count` inputs from `index` on. Only a whole vector is read as one, since the samples have no spare room.
INLINE vec inputs_at(const Memory *memory, long index, int count) {
  if (count >= WIDTH)
    return memory->byte_inputs ? JOIN(convert_, VECTOR(REAL))(VECTOR(vload)(0, memory->inputs + index))
                               : load((global const real *)memory->inputs + index);
  Lanes some = {(vec)0};
  ROLLED for (int i = 0; i < count; i++) some.lane[i] = input_at(memory, index + i);
  return some.all;
}

#define AHEAD 8192  // bytes of samples that are on their way

static void gather(const Memory *memory, RECORD(Gather) op, int step) {
  const int columns = op->columns, size = memory->byte_inputs ? 1 : sizeof(real);
  global const real *scale = locate(memory, op->scaling, step), *offset = scale + op->scaling.stride;
  global real *out = locate(memory, op->out, step);
  const long first = (long)step * memory->batch + op->first_sample;
  const Memory m = *memory;  // a copy, which the stores cannot change
  const int rows = op->rows, ahead = clamp(AHEAD / (columns * size), 4, max(rows, 4));
  const long length = op->sample_length, column = op->first_column, stride = op->out.stride;
  for (int row = 0; row < rows; row++, out += stride) {
    const long start = sample_at(&m, first + row) * length + column;
    // Shuffled samples come from main memory: ask early for one that is some rows on, or in the next step.
    const long later = first + row + ahead + (row + ahead < rows ? 0 : m.batch - rows);
    global const uchar *next = m.inputs + (sample_at(&m, later) * length + column) * size;
    ROLLED for (int byte = 0; byte < columns * size; byte += 64) prefetch_line(next + byte);
    prefetch_line(next + columns * size - 1);
#define SCALE_VECTOR(c) \
  store(out + c, multiply_add(inputs_at(&m, start + c, WIDTH), load(scale + c), load(offset + c)))
    if (columns < WIDTH) {
      SCALAR for (int c = 0; c < columns; c++) out[c] = multiply_add(input_at(&m, start + c), scale[c], offset[c]);
    } else {
      for (long c = 0; c < columns - WIDTH; c += WIDTH) SCALE_VECTOR(c);
      SCALE_VECTOR(columns - WIDTH);  // it may overlap the one before
    }
  }
}

INLINE void turn(vec *square) {
  vec shuffled[WIDTH];
  UNROLL for (int round = 1; round < WIDTH; round *= 2) {
    UNROLL for (int i = 0; i < WIDTH / 2; i++) {
      shuffled[i] = (vec)(square[2 * i].even, square[2 * i + 1].even);
      shuffled[i + WIDTH / 2] = (vec)(square[2 * i].odd, square[2 * i + 1].odd);
    }
    UNROLL for (int i = 0; i < WIDTH; i++) square[i] = shuffled[i];
  }
}

// Fills `rows` x `columns` of `out`, a square at a time. Spare lanes at the end of a row become zero.
APART void transpose(global const real *source, long source_stride, global real *out, long out_stride, int rows,
                      int columns) {
  for (int c = 0; c < columns; c += WIDTH)
    for (int row = 0; row < rows; row += WIDTH) {
      vec square[WIDTH];
      global const real *from = source + c * source_stride + row;
      UNROLL for (int i = 0; i < WIDTH; i++, from += source_stride) {
        square[i] = c + i < columns ? load(from) : (vec)0;
        prefetch_far(from + WIDTH * source_stride);
      }
      turn(square);
      global real *to = out + row * out_stride + c;
      UNROLL for (int i = 0; i < WIDTH; i++, to += out_stride) if (row + i < rows) store(to, square[i]);
    }
}

// Like `gather`, but each sample becomes a column.
static void gather_turned(const Memory *memory, RECORD(Gather) op, int step) {
  const int columns = op->columns, size = memory->byte_inputs ? 1 : sizeof(real);
  global const real *scale = locate(memory, op->scaling, step), *offset = scale + op->scaling.stride;
  const long first = (long)step * memory->batch + op->first_sample, stride = op->out.stride;
  for (int row = 0; row < op->rows; row += WIDTH) {
    long starts[WIDTH];
    SCALAR for (int i = 0; i < WIDTH; i++) {
      starts[i] = sample_at(memory, first + row + i) * op->sample_length + op->first_column;
      const long later = sample_at(memory, first + row + i + WIDTH) * op->sample_length + op->first_column;
      ROLLED for (int byte = 0; byte < columns * size + 63; byte += 64) prefetch_far(memory->inputs + later * size + byte);
    }
    global real *to = locate(memory, op->out, step) + row;
    for (int c = 0; c < columns; c += WIDTH) {
      vec square[WIDTH];
      if (c + WIDTH <= columns) {
        UNROLL for (int i = 0; i < WIDTH; i++) square[i] = inputs_at(memory, starts[i] + c, WIDTH);
      } else {
        vec ends[WIDTH];
        ROLLED for (int i = 0; i < WIDTH; i++) ends[i] = inputs_at(memory, starts[i] + c, columns - c);
        UNROLL for (int i = 0; i < WIDTH; i++) square[i] = ends[i];
      }
      UNROLL for (int i = 0; i < WIDTH; i++) square[i] = multiply_add(square[i], load(scale + c), load(offset + c));
      turn(square);
      UNROLL for (int i = 0; i < WIDTH; i++, to += stride) if (c + i < columns) {
        prefetch_line(to + WIDTH);
        store(to, square[i]);
      }
    }
  }
}

// Samples are turned to lie across a vector's lanes.
static void score(const Memory *memory, RECORD(Score) op, int step) {
  global real *z = locate(memory, op->room, step), *error = z + op->columns * WIDTH;
  for (int row = 0; row < op->rows; row += WIDTH) {
    const int count = min((int)op->rows - row, WIDTH);
    transpose(row_of(memory, op->outputs, step, row), op->outputs.stride, z, WIDTH, op->columns, count);
    score_samples(memory, op, step, row, z, error);
    transpose(error, WIDTH, row_of(memory, op->error, step, row), op->error.stride, count, op->error_width);
  }
}
