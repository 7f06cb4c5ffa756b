// Each layout is stated element by element, as in the PTX manual's sections "Matrix Fragments for
// mma.m16n8k16 with floating point type", "Matrix Fragments for mma.m16n8k8" and "ldmatrix". The
// kernels think in bytes instead, so the two statements check each other.
#include "instructions.h"

namespace host {
namespace {

using tpe::same_bits;

struct Place {
  int row, column;
};

// The manual's groupID and threadID_in_group.
int group(int lane) { return lane >> 2; }
int member(int lane) { return lane % 4; }

template <class Half>
struct Halves {
  static constexpr int kDepth = 16;

  // A register holds its earlier element in its low bits.
  static float element(const uint32_t* registers, int i) {
    return tpe::widen(Half{static_cast<uint16_t>(registers[i / 2] >> 16 * (i % 2))});
  }
  static Place of_a(int lane, int i) {
    const bool is_upper = i < 2 || (i >= 4 && i < 6);
    return {group(lane) + (is_upper ? 0 : 8), member(lane) * 2 + (i & 1) + (i < 4 ? 0 : 8)};
  }
  static Place of_b(int lane, int i) {
    return {member(lane) * 2 + (i & 1) + (i < 2 ? 0 : 8), group(lane)};
  }
};

struct Tf32 {
  static constexpr int kDepth = 8;

  // The tensor cores ignore the 13 lowest bits.
  static float element(const uint32_t* registers, int i) {
    return same_bits<float>(registers[i] & 0xffffe000);
  }
  static Place of_a(int lane, int i) {
    return {group(lane) + (i == 0 || i == 2 ? 0 : 8), member(lane) + (i < 2 ? 0 : 4)};
  }
  static Place of_b(int lane, int i) { return {member(lane) + (i == 0 ? 0 : 4), group(lane)}; }
};

Place of_c(int lane, int i) { return {group(lane) + (i < 2 ? 0 : 8), member(lane) * 2 + (i & 1)}; }

template <class Type>
void mma(void* const* lanes) {
  constexpr int kDepth = Type::kDepth;
  float a[16][kDepth], b[kDepth][8], product[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const Mma& operands = *static_cast<Mma*>(lanes[lane]);
    for (int i = 0; i < kDepth / 2; ++i) {
      const auto [row, column] = Type::of_a(lane, i);
      a[row][column] = Type::element(operands.a, i);
    }
    for (int i = 0; i < kDepth / 4; ++i) {
      const auto [row, column] = Type::of_b(lane, i);
      b[row][column] = Type::element(operands.b, i);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const auto [row, column] = of_c(lane, i);
      static_cast<Mma*>(lanes[lane])->c[i] += product[row][column];
    }
  }
}

}  // namespace

// Lanes 0 to 7 give the rows of the first matrix, 8 to 15 those of the second, and so on. Each four
// neighbouring lanes receive one row of each.
void ldmatrix_x4(void* const* lanes) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const uint4& row = static_cast<Ldmatrix*>(lanes[8 * matrix + lane / 4])->row;
      const uint32_t words[] = {row.x, row.y, row.z, row.w};
      static_cast<Ldmatrix*>(lanes[lane])->registers[matrix] = words[lane % 4];
    }
  }
}

void mma_m16n8k16_f16(void* const* lanes) { mma<Halves<tpe::Float16>>(lanes); }
void mma_m16n8k16_bf16(void* const* lanes) { mma<Halves<tpe::BFloat16>>(lanes); }
void mma_m16n8k8_tf32(void* const* lanes) { mma<Tf32>(lanes); }

uint32_t cvt_rna_tf32(float value) {
  const uint32_t bits = same_bits<uint32_t>(value);
  if (std::isnan(value)) return 0x7fffe000;
  return (std::isfinite(value) ? bits + 0x1000 : bits) & 0xffffe000;
}

}  // namespace host
