// The permutohedral lattice of an image (Adams, Baek and Davis 2010).
#pragma once

#include <array>

#include "crf/buffer.h"
#include "crf/image.h"
#include "crf/vertex_table.h"

namespace refseg::crf {

// Over the first D of a pixel's features x, y, red, green and blue. Only vertices next to a pixel exist.
template <int D>
struct Lattice {
  // The simplex that holds a pixel, and the pixel's share in each corner.
  struct Simplex {
    Vertex corners[D + 1];
    float weights[D + 1];
  };
  struct Neighbors {
    Vertex before, after;
  };

  // Throws std::invalid_argument if the sigmas ask for more cells than can be told apart.
  Lattice(const Image& image, const std::array<double, D>& sigmas);

  int64_t pixels;
  Vertex vertices;                                 // kAbsent included
  Buffer<Simplex> simplices;                       // by pixel
  std::array<Buffer<Neighbors>, D + 1> neighbors;  // by axis, then by vertex
};

}  // namespace refseg::crf
