// The paper places the lattice in the plane Σp = 0 of D + 1 dimensions, with the axes u[j] = (D + 1)·e[j]
// − 1. Here a point is written in the first D of those axes, c[j] = (p[j] − p[D]) / (D + 1). Vertices are
// then the integer points, and the simplex around c is the walk from floor(c) that takes one step along each
// axis, largest fraction first.
#include "crf/lattice.h"

#include <cmath>
#include <limits>
#include <stdexcept>

#include "cpu/vector.h"

namespace refseg::crf {
namespace {

using cpu::Ints, cpu::kLanes, cpu::Vec;

// Maps features to coordinates, and vertices to keys.
template <int D>
struct Geometry {
  Geometry(const Image& image, const std::array<double, D>& sigmas) {
    // Room for the corners and their neighbours, which lie up to about three cells outside the features'
    // range.
    constexpr double kMargin = 16;
    // Past these, float32 no longer places a pixel within its cell, and keys repeat.
    constexpr double kMaxCellsPerFeature = 0x1p20, kMaxCells = 0x1p63;
    constexpr Key kScramble = 0x9e3779b97f4a7c15;  // Odd, so distinct keys stay distinct.

    // A key is a mixed-radix number whose digit j is c[j] − c[j + 1]. Given the digits before it, that
    // depends on feature j alone, so there are only as many keys as the features' box has cells.
    const double ranges[] = {image.width - 1., image.height - 1., 255, 255, 255};
    double cells = 1;
    Key stride = kScramble, previous_stride = 0;
    for (int j = 0; j < D; ++j) {
      // √(2/3) gives splat, blur and slice together a variance of one sigma squared.
      const double scale = ranges[j] > 0 ? std::sqrt(2. / 3 / ((j + 1) * (j + 2))) / sigmas[j] : 0;
      const double radix = std::ceil((j + 2) * scale * ranges[j]) + kMargin;
      cells *= radix;
      if (!(radix >= kMargin && radix < kMaxCellsPerFeature && cells < kMaxCells)) {
        throw std::invalid_argument("the sigmas are too small for an image of this size: raise them");
      }
      scales[j] = scale;
      steps[j] = stride - previous_stride;
      previous_stride = stride;
      stride *= static_cast<Key>(radix);
    }
    steps[D] = -previous_stride;
  }

  // The paper's rotation into the plane. A feature of zero gives exact ties, which black padding relies on.
  INLINE std::array<Vec, D> coordinates(const std::array<Vec, D>& features) const {
    std::array<Vec, D> result;
    Vec sum{};
    UNROLL for (int j = D - 1; j >= 0; --j) {
      sum += features[j] * ((j + 2) * scales[j]);
      if (j > 0) sum -= features[j - 1] * (j * scales[j - 1]);
      result[j] = sum;
    }
    return result;
  }

  float scales[D];
  Key steps[D + 1];  // What one step along each axis adds to a key.
};

// Of kLanes pixels from (x, y) on. Lanes past the end of the row repeat its last pixel.
template <int D>
INLINE std::array<Vec, D> features_at(const Image& image, int64_t x, int64_t y) {
  float values[D][kLanes];
  UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t column = std::min(x + lane, image.width - 1);
    values[0][lane] = column;
    values[1][lane] = y;
    UNROLL for (int j = 2; j < D; ++j) values[j][lane] = image.rgb[(y * image.width + column) * 3 + j - 2];
  }
  std::array<Vec, D> features;
  UNROLL for (int j = 0; j < D; ++j) features[j] = cpu::load(values[j]);
  return features;
}

// The simplices around kLanes points.
template <int D>
struct Walks {
  INLINE explicit Walks(const std::array<Vec, D>& coordinates) {
    // The lowest bits of 1 + fraction carry its axis through the sort, and put lower axes first in a tie.
    constexpr int kAxisBits = 7;
    Vec tagged[D];
    UNROLL for (int j = 0; j < D; ++j) {
      const Ints truncated = __builtin_convertvector(coordinates[j], Ints);
      start[j] = truncated + (__builtin_convertvector(truncated, Vec) > coordinates[j]);  // True is −1.
      const Vec fraction = coordinates[j] - __builtin_convertvector(start[j], Vec);
      tagged[j] = (Vec)(((Ints)(fraction + 1.f) | kAxisBits) ^ j);
      UNROLL for (int i = j; i > 0; --i) {
        const Vec smaller = cpu::min(tagged[i - 1], tagged[i]);
        tagged[i - 1] = cpu::max(tagged[i - 1], tagged[i]);
        tagged[i] = smaller;
      }
    }
    Vec previous = cpu::splat(2);
    UNROLL for (int j = 0; j < D; ++j) {
      const Vec current = (Vec)((Ints)tagged[j] & ~kAxisBits);
      axes[j] = ~(Ints)tagged[j] & kAxisBits;
      weights[j] = previous - current;
      previous = current;
    }
    weights[D] = previous - 1.f;
  }

  Ints start[D], axes[D];
  Vec weights[D + 1];
};

// Gives each pixel of a row its weights and its corners' keys.
template <int D>
void locate_row(const Image& image, int64_t y, const Geometry<D>& geometry,
                typename Lattice<D>::Simplex* simplices, Key* keys) {
  for (int64_t x = 0; x < image.width; x += kLanes) {
    const Walks<D> walks(geometry.coordinates(features_at<D>(image, x, y)));
    for (int lane = 0; lane < kLanes && x + lane < image.width; ++lane) {
      Key key = 0;
      UNROLL for (int j = 0; j < D; ++j) key += walks.start[j][lane] * geometry.steps[j];
      *keys++ = key;
      UNROLL for (int j = 0; j < D; ++j)* keys++ = key += geometry.steps[walks.axes[j][lane]];
      UNROLL for (int j = 0; j <= D; ++j) simplices[x + lane].weights[j] = walks.weights[j][lane];
    }
  }
}

}  // namespace

template <int D>
Lattice<D>::Lattice(const Image& image, const std::array<double, D>& sigmas) : pixels(image.pixels()) {
  if (pixels >= std::numeric_limits<Vertex>::max() / (D + 1)) {
    throw std::invalid_argument("the image has too many pixels: scale it down");
  }
  const Geometry<D> geometry(image, sigmas);
  simplices.resize(pixels);

  // Keys first and look-ups after, so that many look-ups wait for memory at once.
  VertexTable table;
  Buffer<Key> keys(image.width * (D + 1));
  for (int64_t y = 0; y < image.height; ++y) {
    Simplex* row = &simplices[y * image.width];
    locate_row(image, y, geometry, row, keys.data());
    table.make_room(keys.size());
    for (int64_t x = 0; x < image.width; ++x) {
      UNROLL for (int j = 0; j <= D; ++j) row[x].corners[j] = table.insert(keys[x * (D + 1) + j]);
    }
  }

  vertices = table.size();
  for (int axis = 0; axis <= D; ++axis) {
    Buffer<Neighbors>& along = neighbors[axis];
    along.assign(vertices, {kAbsent, kAbsent});
    for (Vertex vertex = kAbsent + 1; vertex < vertices; ++vertex) {
      constexpr Vertex kLookAhead = 32;
      if (vertices - vertex > kLookAhead)
        table.prefetch(table.key(vertex + kLookAhead) + geometry.steps[axis]);
      const Vertex after = table.find(table.key(vertex) + geometry.steps[axis]);
      along[vertex].after = after;
      along[after].before = vertex;
    }
    along[kAbsent].before = kAbsent;
  }
}

template struct Lattice<2>;
template struct Lattice<5>;

}  // namespace refseg::crf
