// Sizes and strides of tensors, and the rule that picks an output's layout.
#pragma once

#include "plan/common.h"

namespace tpe {

struct Layout {
  Indices sizes, strides;  // Strides count elements.

  Index rank() const { return static_cast<Index>(sizes.size()); }
  bool empty() const;
};

// Whether stock operators would give a channels-last result for such a tensor.
bool is_channels_last(const Layout& layout);

// Whether two layouts of the same sizes put every element in the same place.
bool has_strides_of(const Layout& layout, const Layout& other);

// The layout of a fresh tensor. Fails if its size cannot be addressed.
Layout dense_layout(Indices sizes, bool channels_last);

}  // namespace tpe
