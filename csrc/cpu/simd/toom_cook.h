// The Toom-Cook schemes, and their matrices, which are worked out at compile time from the points.
//
// F(m, r) gives m outputs of an r-tap filter in n = m + r - 1 multiplies:
//
//   outputs = At ((G taps) * (Bt inputs))          taps' gradient = Gt ((A outputs) * (Bt inputs))
//
// A and G evaluate a polynomial at n - 1 points and at infinity, and Bt interpolates.
#pragma once

#include <iterator>

namespace tpe::cpu {

constexpr int kMaxPoints = 8;

struct Scheme {
  int outputs, taps;
  int axes;  // The most that it may be nested on. Rounding errors multiply with each.
  double finite_points[kMaxPoints - 1];

  constexpr int points() const { return outputs + taps - 1; }
};

// Each set of points is at or near the one with the least rounding error. A pair of opposite points
// must be neighbours to share its sums.
inline constexpr Scheme kSchemes[] = {
    {3, 2, 2, {0, 1, -1}},
    {5, 2, 2, {0, 0.625, -0.625, 1.5, -1.5}},
    {7, 2, 1, {0, 1, -1, 2, -2, 0.5, -0.5}},
    {2, 3, 2, {0, 1, -1}},
    {3, 3, 2, {0, 1, -1, 0.5}},
    {4, 3, 2, {0, 0.625, -0.625, 1.5, -1.5}},
    {6, 3, 1, {0, 1, -1, 2, -2, 0.5, -0.5}},
    {4, 4, 2, {0, 1, -1, 2, -2, 0.5}},
    {2, 5, 2, {0, 0.625, -0.625, 1.5, -1.5}},
    {4, 5, 1, {0, 1, -1, 2, -2, 0.5, -0.5}},
};
constexpr int kSchemeCount = std::size(kSchemes);

// The first three go to the points, and the last two come back from them.
enum class Transform { kBt, kG, kA, kAt, kGt };
constexpr int kTransformCount = 5;

struct Matrix {
  int rows, columns;
  double at[kMaxPoints][kMaxPoints];
};

constexpr Matrix matrix_of(const Scheme& scheme, Transform transform) {
  const int n = scheme.points(), infinity = n - 1;
  const bool of_taps = transform == Transform::kG || transform == Transform::kGt;
  const int size = transform == Transform::kBt ? n : of_taps ? scheme.taps : scheme.outputs;
  Matrix matrix{n, size, {}};
  for (int p = 0; p < n; ++p) {
    // The polynomial whose roots are the other finite points, and its value at this one.
    double polynomial[kMaxPoints] = {1}, value = 1;
    for (int other = 0; other < infinity; ++other) {
      if (other == p) continue;
      const double root = scheme.finite_points[other];
      for (int i = n - 1; i >= 0; --i) {
        polynomial[i] = (i > 0 ? polynomial[i - 1] : 0) - root * polynomial[i];
      }
      if (p < infinity) value *= scheme.finite_points[p] - root;
    }
    double power = of_taps ? 1 / value : 1;
    for (int i = 0; i < size; ++i) {
      matrix.at[p][i] = transform == Transform::kBt ? polynomial[i]
                        : p < infinity              ? power
                                                    : i == size - 1;
      if (p < infinity) power *= scheme.finite_points[p];
    }
  }
  if (transform < Transform::kAt) return matrix;
  Matrix transposed{size, n, {}};
  for (int p = 0; p < n; ++p) {
    for (int i = 0; i < size; ++i) transposed.at[i][p] = matrix.at[p][i];
  }
  return transposed;
}

}  // namespace tpe::cpu
