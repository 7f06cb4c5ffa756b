// Converts the fill value of `pad` to the bytes of one element.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e4m3fnuz.h>
#include <torch/headeronly/util/Float8_e5m2.h>
#include <torch/headeronly/util/Float8_e5m2fnuz.h>
#include <torch/headeronly/util/Float8_e8m0fnu.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <limits>

#include "bindings/tensor.h"
#include "plan/pad.h"

namespace tpe {

// `exact` replaces `real` for integer dtypes. It holds a uint64 above 2^63 as its two's
// complement, and `real` then tells the two readings apart.
struct FillValue {
  double real, imag;
  std::optional<int64_t> exact;
};

// Returns false if the value lies outside the range of T.
template <class T>
bool convert_fill(double value, std::optional<int64_t> exact, T& result) {
  using Limits = std::numeric_limits<T>;
  if constexpr (std::is_integral_v<T>) {
    if (!exact && !(std::abs(value) <= 0x1p64)) return false;
    const __int128 low = exact ? *exact : static_cast<__int128>(std::floor(value));
    const __int128 wrap = exact && *exact < 0 && value >= 0x1p63 ? __int128{1} << 64 : 0;
    const __int128 high = exact ? *exact : static_cast<__int128>(std::ceil(value));
    result = static_cast<T>(value < 0 ? high : low);
    return low + wrap >= Limits::lowest() && high + wrap <= Limits::max();
  } else {
    const double largest = static_cast<Sum<T>>(Limits::max());
    if (std::abs(value) > largest && !(std::isinf(value) && Limits::has_infinity)) return false;
    result = static_cast<T>(static_cast<Sum<T>>(value));
    return true;
  }
}

// `parts` is 2 for a complex dtype, whose parts have type T.
template <class T>
Fill repeated_fill(const Tensor& input, const FillValue& value, int parts = 1) {
  T element[2]{};
  const bool fits = convert_fill(value.real, value.exact, element[0]) &&
                    (parts == 2 ? convert_fill(value.imag, {}, element[1]) : value.imag == 0);
  if (!fits) {
    std::ostringstream shown;
    shown.precision(17);
    shown << value.real;
    if (value.imag != 0) shown << std::showpos << value.imag << 'j';
    fail("value ", shown.str(), " cannot be converted to type ", dtype_name(input),
         " without overflow");
  }
  Fill fill;
  for (size_t i = 0; i < sizeof fill / sizeof(T); ++i) {
    std::memcpy(fill.bytes + i * sizeof(T), &element[i % parts], sizeof(T));
  }
  return fill;
}

inline Fill make_fill(const Tensor& input, const FillValue& value) {
  const bool nonzero = value.real != 0 || value.imag != 0 || value.exact.value_or(0) != 0;
  // clang-format off
  switch (dtype_of(input)) {
    case ScalarType::Bool: return repeated_fill<uint8_t>(input, {0, 0, nonzero});
    case ScalarType::Byte: return repeated_fill<uint8_t>(input, value);
    case ScalarType::UInt16: return repeated_fill<uint16_t>(input, value);
    case ScalarType::UInt32: return repeated_fill<uint32_t>(input, value);
    case ScalarType::UInt64: return repeated_fill<uint64_t>(input, value);
    case ScalarType::Char: return repeated_fill<int8_t>(input, value);
    case ScalarType::Short: return repeated_fill<int16_t>(input, value);
    case ScalarType::Int: return repeated_fill<int32_t>(input, value);
    case ScalarType::Long: return repeated_fill<int64_t>(input, value);
    case ScalarType::Half: return repeated_fill<c10::Half>(input, value);
    case ScalarType::BFloat16: return repeated_fill<c10::BFloat16>(input, value);
    case ScalarType::Float: return repeated_fill<float>(input, value);
    case ScalarType::Double: return repeated_fill<double>(input, value);
    case ScalarType::ComplexHalf: return repeated_fill<c10::Half>(input, value, 2);
    case kBComplex32: return repeated_fill<c10::BFloat16>(input, value, 2);
    case ScalarType::ComplexFloat: return repeated_fill<float>(input, value, 2);
    case ScalarType::ComplexDouble: return repeated_fill<double>(input, value, 2);
    case ScalarType::Float8_e5m2: return repeated_fill<c10::Float8_e5m2>(input, value);
    case ScalarType::Float8_e4m3fn: return repeated_fill<c10::Float8_e4m3fn>(input, value);
    case ScalarType::Float8_e5m2fnuz: return repeated_fill<c10::Float8_e5m2fnuz>(input, value);
    case ScalarType::Float8_e4m3fnuz: return repeated_fill<c10::Float8_e4m3fnuz>(input, value);
    case ScalarType::Float8_e8m0fnu: return repeated_fill<c10::Float8_e8m0fnu>(input, value);
    default: break;
  }
  // clang-format on
  check(!nonzero, "value must be 0 for packed type ", dtype_name(input), ", got ", value.real);
  return {};
}

}  // namespace tpe
