/* The simulator. It checks every address, so that a fault in the compiler is an error and not a wrong number. */
#include "machine.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tinsmith/hooks.h"

static const char *const mnemonics[CHERRY_OPCODES] = {
    [CHERRY_NONE] = "none",
    [CHERRY_DMA_IN] = "dma.in",
    [CHERRY_DMA_OUT] = "dma.out",
    [CHERRY_DMA_ZERO] = "dma.zero",
    [CHERRY_LOAD] = "load",
    [CHERRY_STORE] = "store",
    [CHERRY_MOVE] = "move",
    [CHERRY_MATMUL] = "matmul",
    [CHERRY_MULACC] = "mulacc",
    [CHERRY_SUM] = "sum",
    [CHERRY_MAX] = "max",
    [CHERRY_RELU] = "relu",
    [CHERRY_EXP] = "exp",
    [CHERRY_LOG] = "log",
    [CHERRY_GT0] = "gt0",
    [CHERRY_ADD] = "add",
    [CHERRY_SUB] = "sub",
    [CHERRY_MUL] = "mul",
    [CHERRY_DIV] = "div",
    [CHERRY_POW] = "pow",
    [CHERRY_SQRT] = "ext.sqrt",
    [CHERRY_ABS] = "ext.abs",
    [CHERRY_LESS] = "ext.lt",
    [CHERRY_LESS_EQUAL] = "ext.le",
    [CHERRY_EQUAL] = "ext.eq",
    [CHERRY_NOT_EQUAL] = "ext.ne",
    [CHERRY_MAXIMUM] = "ext.maximum",
    [CHERRY_MINIMUM] = "ext.minimum",
    [CHERRY_SELECT] = "ext.select",
};

static const char *const register_names[CHERRY_REGISTERS] = {"input", "weights", "output", "zero"};

static bool is_dma(cherry_opcode opcode) { return opcode >= CHERRY_DMA_IN && opcode <= CHERRY_DMA_ZERO; }
static bool uses_sram(cherry_opcode opcode) { return opcode >= CHERRY_DMA_IN && opcode <= CHERRY_STORE; }
static bool uses_dram(cherry_opcode opcode) { return opcode == CHERRY_DMA_IN || opcode == CHERRY_DMA_OUT; }

typedef struct operand {
  char text[80];
} operand;

static operand pattern_text(bool is_used, const char *space, cherry_pattern pattern) {
  operand result = {""};
  if (is_used)
    snprintf(result.text, sizeof result.text, " %s[%" PRId64 " : %" PRId64 ", %" PRId64 "]", space, pattern.start,
             pattern.row_stride, pattern.column_stride);
  return result;
}

static void list(const cherry_instruction *in) {
  operand registers = {""}, size = {""};
  if (in->opcode == CHERRY_MOVE)
    snprintf(registers.text, sizeof registers.text, " %s %s", register_names[in->reg], register_names[in->source]);
  else if (in->opcode == CHERRY_LOAD || in->opcode == CHERRY_STORE)
    snprintf(registers.text, sizeof registers.text, " %s", register_names[in->reg]);
  if (uses_sram(in->opcode)) snprintf(size.text, sizeof size.text, " %" PRId64 "x%" PRId64, in->rows, in->columns);
  tin_log_message(TIN_LOG_INFO, "  %s%s%s%s%s", mnemonics[in->opcode], registers.text,
                  pattern_text(uses_sram(in->opcode), "sram", in->sram).text,
                  pattern_text(uses_dram(in->opcode), "dram", in->dram).text, size.text);
}

/* A pattern is linear, so it is in range if its corners are. */
static bool in_range(const cherry_instruction *in, cherry_pattern pattern, int64_t size) {
  for (int corner = 0; corner < 4; corner++) {
    __int128 address = pattern.start + (__int128)(corner / 2) * (in->rows - 1) * pattern.row_stride +
                       (__int128)(corner % 2) * (in->columns - 1) * pattern.column_stride;
    if (address < 0 || address >= size) return false;
  }
  return true;
}

static const char *problem_with(const cherry_instruction *in) {
  bool writes_register = in->opcode == CHERRY_LOAD || in->opcode == CHERRY_MOVE;
  if (in->opcode == CHERRY_NONE) return "is no instruction";
  if (writes_register && in->reg == CHERRY_ZERO) return "writes the zero register";
  if (!uses_sram(in->opcode)) return NULL;
  int64_t longest = is_dma(in->opcode) ? CHERRY_SRAM : CHERRY_SIDE;
  if (in->rows < 1 || in->columns < 1 || in->rows > longest || in->columns > longest) return "has a bad length";
  if (!in_range(in, in->sram, CHERRY_SRAM)) return "leaves the SRAM";
  return uses_dram(in->opcode) && !in_range(in, in->dram, in->memory.count) ? "leaves its buffer" : NULL;
}

static void copy(const cherry_instruction *in, float *to, cherry_pattern to_pattern, const float *from,
                 cherry_pattern from_pattern) {
  for (int64_t row = 0; row < in->rows; row++) {
    float *target = to + cherry_at(to_pattern, row, 0);
    const float *source = from + cherry_at(from_pattern, row, 0);
    if (to_pattern.column_stride == 1 && from_pattern.column_stride == 1) {
      memcpy(target, source, (size_t)in->columns * sizeof(float));
      continue;
    }
    for (int64_t column = 0; column < in->columns; column++)
      target[column * to_pattern.column_stride] = source[column * from_pattern.column_stride];
  }
}

static void transfer(cherry_machine *machine, const cherry_instruction *in) {
  static const float zero = 0;
  if (in->opcode == CHERRY_DMA_IN) copy(in, machine->sram, in->sram, in->memory.values, in->dram);
  if (in->opcode == CHERRY_DMA_OUT) copy(in, in->memory.values, in->dram, machine->sram, in->sram);
  if (in->opcode == CHERRY_DMA_ZERO) copy(in, machine->sram, in->sram, &zero, (cherry_pattern){0});
  int64_t bytes = in->rows * in->columns * (int64_t)sizeof(float);
  machine->counters.dma_transfers++;
  machine->counters.dma_bytes += bytes;
  machine->counters.cycles += (bytes + CHERRY_DMA_BYTES_PER_CYCLE - 1) / CHERRY_DMA_BYTES_PER_CYCLE;
}

static void access_sram(cherry_machine *machine, const cherry_instruction *in) {
  static const cherry_pattern dense = {0, CHERRY_SIDE, 1};
  cherry_tile *tile = &machine->registers[in->reg];
  if (in->opcode == CHERRY_STORE) {
    copy(in, machine->sram, in->sram, (const float *)tile->at, dense);
    machine->counters.stores++;
    return;
  }
  if (in->rows * in->columns < CHERRY_TILE) memset(tile->at, 0, sizeof tile->at);
  copy(in, (float *)tile->at, dense, machine->sram, in->sram);
  tile->rows = in->rows;
  tile->columns = in->columns;
  machine->counters.loads++;
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void multiply_matrices(const cherry_tile *restrict a, const cherry_tile *restrict b, cherry_tile *restrict out) {
  int64_t depth = a->columns > b->rows ? a->columns : b->rows; /* further products are 0 * 0 */
  for (int row = 0; row < CHERRY_SIDE; row++) {
    float sums[CHERRY_SIDE] = {0};
    for (int k = 0; k < depth; k++) {
#pragma GCC unroll 32
      for (int column = 0; column < CHERRY_SIDE; column++) sums[column] += a->at[row][k] * b->at[k][column];
    }
    for (int column = 0; column < CHERRY_SIDE; column++) out->at[row][column] += sums[column];
  }
}

static float maximum(float a, float b) { return a > b || isnan(a) ? a : b; }

static void reduce_rows(cherry_opcode opcode, const cherry_tile *input, cherry_tile *output) {
  memset(output->at, 0, sizeof output->at);
  for (int column = 0; column < CHERRY_SIDE; column++) {
    float total = input->at[0][column];
    for (int row = 1; row < CHERRY_SIDE; row++)
      total = opcode == CHERRY_SUM ? total + input->at[row][column] : maximum(total, input->at[row][column]);
    output->at[0][column] = total;
  }
}

static float lane_result(cherry_opcode opcode, float input, float weight, float output) {
  switch (opcode) {
  case CHERRY_MULACC: return output + input * weight;
  case CHERRY_RELU: return maximum(input, 0);
  case CHERRY_EXP: return expf(input);
  case CHERRY_LOG: return logf(input);
  case CHERRY_GT0: return input > 0;
  case CHERRY_ADD: return input + weight;
  case CHERRY_SUB: return input - weight;
  case CHERRY_MUL: return input * weight;
  case CHERRY_DIV: return input / weight;
  case CHERRY_POW: return powf(input, weight);
  case CHERRY_SQRT: return sqrtf(input);
  case CHERRY_ABS: return fabsf(input);
  case CHERRY_LESS: return input < weight;
  case CHERRY_LESS_EQUAL: return input <= weight;
  case CHERRY_EQUAL: return input == weight;
  case CHERRY_NOT_EQUAL: return input != weight;
  case CHERRY_MAXIMUM: return maximum(input, weight);
  case CHERRY_MINIMUM: return -maximum(-input, -weight);
  default: return output != 0 ? input : weight;
  }
}

static void count_computation(tin_cherry_counters *counters, cherry_opcode opcode, const cherry_tile *input,
                              const cherry_tile *weights) {
  if (opcode == CHERRY_MATMUL) {
    counters->matmuls++;
    counters->useful_products += input->rows * least(input->columns, weights->rows) * weights->columns;
    counters->possible_products += (int64_t)CHERRY_TILE * CHERRY_SIDE;
  } else if (opcode == CHERRY_MULACC) {
    counters->multiply_accumulates++;
    counters->useful_products += least(input->rows, weights->rows) * least(input->columns, weights->columns);
    counters->possible_products += CHERRY_TILE;
  } else {
    ++*(opcode <= CHERRY_MAX   ? &counters->reductions
        : opcode < CHERRY_SQRT ? &counters->elementwise
                               : &counters->extensions);
  }
}

static void compute(cherry_machine *machine, cherry_opcode opcode) {
  const cherry_tile *input = &machine->registers[CHERRY_INPUT], *weights = &machine->registers[CHERRY_WEIGHTS];
  cherry_tile *output = &machine->registers[CHERRY_OUTPUT];
  count_computation(&machine->counters, opcode, input, weights);
  output->rows = output->columns = CHERRY_SIDE;
  if (opcode == CHERRY_MATMUL)
    multiply_matrices(input, weights, output);
  else if (opcode == CHERRY_SUM || opcode == CHERRY_MAX)
    reduce_rows(opcode, input, output);
  else
    for (int row = 0; row < CHERRY_SIDE; row++)
      for (int column = 0; column < CHERRY_SIDE; column++)
        output->at[row][column] =
            lane_result(opcode, input->at[row][column], weights->at[row][column], output->at[row][column]);
}

void tn_cherry_execute(cherry_machine *machine, const cherry_instruction *instruction) {
  if (machine->fault != TIN_OK) return;
  if (machine->lines_to_list > 0) {
    machine->lines_to_list--;
    list(instruction);
  }
  const char *problem = problem_with(instruction);
  if (problem) {
    machine->fault =
        tin_fail(TIN_ERR_DEVICE, "CHERRY: in cycle %" PRId64 ", a %s at SRAM address %" PRId64 " %s",
                 machine->counters.cycles, mnemonics[instruction->opcode], instruction->sram.start, problem);
    return;
  }
  if (is_dma(instruction->opcode)) {
    transfer(machine, instruction);
    return;
  }
  machine->counters.instructions++;
  machine->counters.cycles++;
  if (instruction->opcode == CHERRY_MOVE) {
    machine->registers[instruction->reg] = machine->registers[instruction->source];
    machine->counters.moves++;
  } else if (uses_sram(instruction->opcode)) {
    access_sram(machine, instruction);
  } else {
    compute(machine, instruction->opcode);
  }
}
