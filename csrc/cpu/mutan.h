// LSCM's Mutan product. A few pixels' heads are read and squashed once, for all of the image's expressions.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

// The heads of some pixels of one image, [pixel][head·C + c], as many as stay in cache.
class MutanTile {
 public:
  explicit MutanTile(const Mutan& problem)
      : p(problem),
        width(p.heads * p.channels),
        height(max<int64_t>(4, min(kTile, 32'768 / width))),
        head_buffer_(height, width),
        language_buffer_(p.heads, p.channels),
        heads(head_buffer_.get()) {}

  void load_heads(int64_t image, RowSet rows) {
    const Rows raw = Matrix(p.vision, image, width).read(rows, head_buffer_);
    for (int64_t n = 0; n < rows.count; ++n) {
      for_vectors(width,
                  [&](int64_t c, int k) INLINE_LAMBDA { store(heads[n] + c, tanh(load(raw[n] + c, k)), k); });
    }
  }

  // Calls body(expression, its heads) for each expression of the image.
  template <class Body>
  void for_expressions(int64_t image, Body body) {
    for (int64_t e = 0; e < p.expressions; ++e) {
      if (p.image_index[e * p.index_stride] != image) continue;
      body(e, Matrix(p.language, e, p.channels).read({0, p.heads}, language_buffer_));
    }
  }

  // Pixel n before its normalisation.
  INLINE void product(float* target, int64_t n, Rows language) const {
    for_vectors(p.channels, [&](int64_t c, int k) INLINE_LAMBDA {
      Vec sum{};
      for (int64_t h = 0; h < p.heads; ++h)
        sum += load(heads[n] + h * p.channels + c, k) * load(language[h] + c, k);
      store(target + c, tanh(sum), k);
    });
  }

  const Mutan& p;
  const int64_t width, height;

 private:
  RowBuffer head_buffer_, language_buffer_;

 public:
  const Rows heads;
};

void mutan(const MutanForward& p) {
  const int64_t C = p.channels;
  Chunks(p.images, p.pixel_count, 8 * p.heads * C).run([&](int64_t image, int64_t, RowSet pixels) {
    MutanTile tile(p);
    RowBuffer result_buffer(tile.height, C);
    for_tiles(
        pixels,
        [&](RowSet rows, bool) {
          tile.load_heads(image, rows);
          tile.for_expressions(image, [&](int64_t e, Rows language) {
            const Matrix fused(p.fused, e, C);
            const Rows result = fused.place(rows, result_buffer);
            for (int64_t n = 0; n < rows.count; ++n) tile.product(result[n], n, language);
            for (int64_t n = 0; n < rows.count; ++n)
              multiply(result[n], p.length * inverse_norm(dot(result[n], result[n], C)), C);
            fused.commit(rows, result);
          });
        },
        tile.height);
  });
}

void mutan_backward(const MutanBackward& p) {
  const int64_t C = p.channels, H = p.heads;
  const Chunks chunks(p.images, p.pixel_count, 8 * H * C);
  RowBuffer partial_buffer(p.expressions * chunks.per_sample * H, C);
  const auto partial = [&, all = partial_buffer.get()](int64_t e, int64_t chunk) {
    return all.from((e * chunks.per_sample + chunk) * H);
  };
  chunks.run([&](int64_t image, int64_t chunk, RowSet pixels) {
    MutanTile tile(p);
    RowBuffer result_buffer(tile.height, H * C), given_buffer(tile.height, C), row_buffer(2 * tile.height, C);
    const Rows products = row_buffer.get(), grad_sums = products.from(tile.height);
    const Matrix grad_vision(p.grad_vision, image, H * C);
    for_tiles(
        pixels,
        [&](RowSet rows, bool later) {
          tile.load_heads(image, rows);
          const Rows result = grad_vision.place(rows, result_buffer);
          fill_zero(result, rows.count, H * C);
          tile.for_expressions(image, [&](int64_t e, Rows language) {
            const Rows given = Matrix(p.grad_fused, e, C).read(rows, given_buffer),
                       grad_language = partial(e, chunk);
            for (int64_t n = 0; n < rows.count; ++n) tile.product(products[n], n, language);
            for (int64_t n = 0; n < rows.count; ++n) {
              normalize_backward(grad_sums[n], given[n], products[n], C);
              for_vectors(C, [&](int64_t c, int k) INLINE_LAMBDA {
                const Vec value = load(products[n] + c, k);
                store(grad_sums[n] + c, load(grad_sums[n] + c, k) * (1 - value * value) * p.length, k);
              });
            }
            for (int64_t h = 0; h < H; ++h) {
              for_vectors(C, [&](int64_t c, int k) INLINE_LAMBDA {
                const Vec weight = load(language[h] + c, k);
                Vec sum = later ? load(grad_language[h] + c, k) : Vec{};
                for (int64_t n = 0; n < rows.count; ++n) {
                  const Vec gradient = load(grad_sums[n] + c, k);
                  sum += gradient * load(tile.heads[n] + h * C + c, k);
                  store(result[n] + h * C + c, load(result[n] + h * C + c, k) + gradient * weight, k);
                }
                store(grad_language[h] + c, sum, k);
              });
            }
          });
          for (int64_t n = 0; n < rows.count; ++n) {
            for_vectors(H * C, [&](int64_t c, int k) INLINE_LAMBDA {
              const Vec head = load(tile.heads[n] + c, k);
              store(result[n] + c, load(result[n] + c, k) * (1 - head * head), k);
            });
          }
          grad_vision.commit(rows, result);
        },
        tile.height);
  });
  chunks.for_each(p.expressions, [&](int64_t e) {
    for (int64_t chunk = 1; chunk < chunks.per_sample; ++chunk)
      for (int64_t h = 0; h < H; ++h) add_multiple(partial(e, 0)[h], partial(e, chunk)[h], 1, C);
    Matrix(p.grad_language, e, C).write({0, H}, partial(e, 0));
  });
}

}  // namespace
}  // namespace refseg::cpu
