#pragma once

#include <cstdint>

namespace refseg::crf {

struct Image {
  const uint8_t* rgb;  // [height, width, 3], contiguous
  int64_t height, width;

  int64_t pixels() const { return height * width; }
};

}  // namespace refseg::crf
