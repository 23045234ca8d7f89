// The pointwise part of LSCM's ConvLSTM. Each layer norm needs sums over a whole sample before the chain can
// go on, so the chain is run in stages. Each stage goes through it as far as its own sums, and takes
// from scratch memory what earlier stages got from tanh and sigmoid.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

// The five layer norms: candidate, input, forget and output gates, and the new cell.
enum Norm { kJ, kI, kF, kO, kC, kNorms };
constexpr int kGain = 0, kBias = kNorms, kPeephole = 2 * kNorms - kI;
constexpr double kNormEpsilon = 1e-5;

enum Stage { kGateMoments, kCellMoments, kResults, kCellGradientSums, kGateGradientSums, kGradients };

// What is kept between stages. The forward pass needs only the first.
enum Slot { kRawCell, kCandidate, kInput, kForget, kOutputGradient, kNextCellGradient, kSlots };

// Per norm, Σx and Σx² forward; Σg and Σg·x̂ backward.
struct NormSums {
  double forward[kNorms][2], backward[kNorms][2];
};

template <class Problem>
class CellStages {
 public:
  explicit CellStages(const Problem& problem)
      : p(problem),
        C(p.channels),
        chunks(p.batch, p.pixel_count, 64 * C),
        tasks(p.batch * chunks.per_sample),
        sum_buffer_(tasks),
        parameter_buffer_(kCellParameterRows, C),
        partial_buffer_(tasks * kCellParameterRows, C),
        sums_(sum_buffer_.get()),
        parameters_(Matrix(p.parameters, 0, C).read({0, kCellParameterRows}, parameter_buffer_)),
        partials(partial_buffer_.get()) {
    __builtin_memset(sums_, 0, tasks * sizeof(NormSums));
  }

  // A sample that one thread has to itself stays in its cache through all the stages.
  template <Stage... Stages>
  void run() const {
    if (chunks.per_sample == 1) {
      chunks.run([&](int64_t sample, int64_t, RowSet rows) {
        RowBuffer kept(p.pixel_count * kKept, C);
        (stage<Stages>(sample, 0, rows, kept.get()), ...);
      });
    } else {
      RowBuffer buffer(p.batch * p.pixel_count * kKept, C);
      const Rows kept = buffer.get();
      (chunks.run([&](int64_t sample, int64_t chunk, RowSet rows) {
        stage<Stages>(sample, chunk, rows, kept.from(sample * p.pixel_count * kKept));
      }),
       ...);
    }
  }

  const Problem& p;
  const int64_t C;
  const Chunks chunks;
  const int64_t tasks;

 private:
  static constexpr int64_t kHeight = 16;
  static constexpr int kKept = requires(Problem problem) { problem.grad_gates; } ? kSlots : 1;

  struct Statistics {
    float mean, inverse_deviation, mean_gradient, mean_projection;
  };
  struct Tile {
    Rows gates, cell, grad_hidden, grad_next_cell, first_result, second_result, kept;
  };

  static constexpr bool sums_in(Stage stage, int norm) {
    return norm < kO ? stage == kGateMoments || stage == kGateGradientSums
                     : stage == kCellMoments || stage == kCellGradientSums;
  }

  // Reads only the sums of earlier stages: other threads are writing this stage's.
  template <Stage S>
  Statistics statistics(int64_t sample, int norm) const {
    const bool forward = S <= kResults && S > (norm < kO ? kGateMoments : kCellMoments);
    const bool backward = S > (norm < kO ? kGateGradientSums : kCellGradientSums);
    double means[4] = {};
    for (int64_t chunk = 0; chunk < chunks.per_sample; ++chunk) {
      const NormSums& part = sums_[sample * chunks.per_sample + chunk];
      for (int i = 0; i < 2; ++i) {
        if (forward) means[i] += part.forward[norm][i] / (p.pixel_count * C);
        if (backward) means[2 + i] += part.backward[norm][i] / (p.pixel_count * C);
      }
    }
    if constexpr (kKept == kSlots) {
      const float* pair = p.statistics + (sample * kNorms + norm) * 2;
      return {pair[0], pair[1], float(means[2]), float(means[3])};
    }
    const double variance = max(0.0, means[1] - means[0] * means[0]);
    return {float(means[0]), float(1 / __builtin_sqrt(variance + kNormEpsilon)), 0, 0};
  }

  template <Stage S>
  void stage(int64_t sample, int64_t chunk, RowSet pixels, Rows kept) const {
    const int64_t task = sample * chunks.per_sample + chunk;
    Statistics norms[kNorms];
    for (int norm = 0; norm < kNorms; ++norm) norms[norm] = statistics<S>(sample, norm);
    for (int norm = 0; S == kResults && chunk == 0 && norm < kNorms; ++norm) {
      p.statistics[(sample * kNorms + norm) * 2] = norms[norm].mean;
      p.statistics[(sample * kNorms + norm) * 2 + 1] = norms[norm].inverse_deviation;
    }
    const Rows grad_parameters = partials.from(task * kCellParameterRows);
    if constexpr (S == kGradients) fill_zero(grad_parameters, kCellParameterRows, C);
    RowBuffer gate_buffer(kHeight, 4 * C), cell_buffer(kHeight, C), hidden_buffer(kHeight, C),
        next_buffer(kHeight, C);
    RowBuffer first_buffer(kHeight, 4 * C), second_buffer(kHeight, C);
    const auto results = [&] {
      if constexpr (S == kResults) {
        return Results{Matrix(p.hidden, sample, C), Matrix(p.next_cell, sample, C)};
      } else if constexpr (S == kGradients) {
        return Results{Matrix(p.grad_gates, sample, 4 * C), Matrix(p.grad_cell, sample, C)};
      } else {
        return 0;
      }
    }();
    for_tiles(
        pixels,
        [&](RowSet rows, bool) {
          Tile tile{};
          tile.kept = kept.from(rows.first * kKept);
          tile.gates = Matrix(p.gates, sample, 4 * C).read(rows, gate_buffer);
          tile.cell = Matrix(p.cell, sample, C).read(rows, cell_buffer);
          if constexpr (S == kCellGradientSums) {
            tile.grad_hidden = Matrix(p.grad_hidden, sample, C).read(rows, hidden_buffer);
            tile.grad_next_cell = Matrix(p.grad_next_cell, sample, C).read(rows, next_buffer);
          }
          if constexpr (S == kResults || S == kGradients) {
            tile.first_result = results.first.place(rows, first_buffer);
            tile.second_result = results.second.place(rows, second_buffer);
          }
          Vec sums[kNorms][2] = {};
          for (int64_t n = 0; n < rows.count; ++n) {
            for_vectors(C, [&](int64_t c, int k)
                               INLINE_LAMBDA { chain<S>(tile, n, c, k, norms, sums, grad_parameters); });
          }
          if constexpr (S == kResults || S == kGradients) {
            results.first.commit(rows, tile.first_result);
            results.second.commit(rows, tile.second_result);
          }
          UNROLL for (int norm = 0; norm < kNorms; ++norm) {
            if (!sums_in(S, norm)) continue;
            double* totals = S < kResults ? sums_[task].forward[norm] : sums_[task].backward[norm];
            for (int i = 0; i < 2; ++i) totals[i] += sum_lanes(sums[norm][i]);
          }
        },
        kHeight);
  }

  struct Results {
    Matrix first, second;
  };

  // Channels c to c+k of pixel n, as far as stage S goes.
  template <Stage S>
  INLINE void chain(const Tile& tile, int64_t n, int64_t c, int k, const Statistics (&norms)[kNorms],
                    Vec (&sums)[kNorms][2], Rows grad_parameters) const {
    const auto parameter = [&](int row) INLINE_LAMBDA { return load(parameters_[row] + c, k); };
    const auto gate = [&](int norm) INLINE_LAMBDA { return load(tile.gates[n] + norm * C + c, k); };
    const auto add_sums = [&](int norm, Vec value, Vec factor) INLINE_LAMBDA {
      if (!(__builtin_constant_p(k) && k == kLanes)) value = first_lanes(k) ? value : Vec{};
      sums[norm][0] += value;
      sums[norm][1] += value * factor;
    };
    Vec standard[kNorms] = {};
    const auto normalise = [&](int norm, Vec value) INLINE_LAMBDA {
      if (S < kResults && sums_in(S, norm)) add_sums(norm, value, value);
      standard[norm] = (value - norms[norm].mean) * norms[norm].inverse_deviation;
      return standard[norm] * parameter(kGain + norm) + parameter(kBias + norm);
    };

    const auto keep = [&](Slot slot, Stage first, Vec value) INLINE_LAMBDA {
      if (slot >= kKept) return value;
      float* place = tile.kept[n * kKept + slot] + c;
      if (S == first) store(place, value);
      return S > first ? load(place) : value;
    };

    // What a stage does not use, the compiler drops.
    const Vec cell = load(tile.cell[n] + c, k);
    const Vec j = keep(kCandidate, kCellMoments, tanh(normalise(kJ, gate(kJ))));
    const Vec i =
        keep(kInput, kCellMoments, sigmoid(normalise(kI, gate(kI) + parameter(kPeephole + kI) * cell)));
    const Vec f =
        keep(kForget, kCellMoments, sigmoid(normalise(kF, gate(kF) + parameter(kPeephole + kF) * cell) + 1));
    const Vec raw_cell = keep(kRawCell, kCellMoments, f * cell + i * j);
    const Vec o = sigmoid(normalise(kO, gate(kO) + parameter(kPeephole + kO) * raw_cell));
    const Vec next_cell = normalise(kC, raw_cell), squashed = tanh(next_cell);
    if constexpr (S == kResults) {
      store(tile.first_result[n] + c, o * squashed, k);
      store(tile.second_result[n] + c, next_cell, k);
    } else if constexpr (S > kResults) {
      const auto add_gradient = [&](int row, Vec value) INLINE_LAMBDA {
        if (S == kGradients) store(grad_parameters[row] + c, load(grad_parameters[row] + c) + value);
      };
      const auto normalise_backward = [&](int norm, Vec gradient) INLINE_LAMBDA {
        add_gradient(kGain + norm, gradient * standard[norm]);
        add_gradient(kBias + norm, gradient);
        gradient *= parameter(kGain + norm);
        if (sums_in(S, norm)) add_sums(norm, gradient, standard[norm]);
        const Statistics& s = norms[norm];
        return (gradient - s.mean_gradient - standard[norm] * s.mean_projection) * s.inverse_deviation;
      };
      const auto given = [&](Rows rows)
                             INLINE_LAMBDA { return S == kCellGradientSums ? load(rows[n] + c, k) : Vec{}; };
      const Vec grad_hidden = given(tile.grad_hidden);
      const Vec grad_next = keep(kNextCellGradient, kCellGradientSums,
                                 given(tile.grad_next_cell) + grad_hidden * o * (1 - squashed * squashed));
      const Vec grad_o = normalise_backward(
          kO, keep(kOutputGradient, kCellGradientSums, grad_hidden * squashed * o * (1 - o)));
      const Vec grad_raw = normalise_backward(kC, grad_next) + grad_o * parameter(kPeephole + kO);
      const Vec grad_j = normalise_backward(kJ, grad_raw * i * (1 - j * j));
      const Vec grad_i = normalise_backward(kI, grad_raw * j * i * (1 - i));
      const Vec grad_f = normalise_backward(kF, grad_raw * cell * f * (1 - f));
      add_gradient(kPeephole + kI, grad_i * cell);
      add_gradient(kPeephole + kF, grad_f * cell);
      add_gradient(kPeephole + kO, grad_o * raw_cell);
      if constexpr (S == kGradients) {
        const Vec grad_gates[] = {grad_j, grad_i, grad_f, grad_o};
        UNROLL for (int norm = 0; norm < 4; ++norm)
            store(tile.first_result[n] + norm * C + c, grad_gates[norm], k);
        const Vec peeped = grad_i * parameter(kPeephole + kI) + grad_f * parameter(kPeephole + kF);
        store(tile.second_result[n] + c, grad_raw * f + peeped, k);
      }
    }
  }

  Buffer<NormSums> sum_buffer_;
  RowBuffer parameter_buffer_, partial_buffer_;
  NormSums* const sums_;
  const Rows parameters_;

 public:
  // Each task's share of the parameters' gradient.
  const Rows partials;
};

void conv_lstm_cell(const ConvLstmCellForward& p) {
  CellStages(p).run<kGateMoments, kCellMoments, kResults>();
}

void conv_lstm_cell_backward(const ConvLstmCellBackward& p) {
  const CellStages stages(p);
  stages.run<kCellMoments, kCellGradientSums, kGateGradientSums, kGradients>();
  for (int64_t row = kCellParameterRows; row < stages.tasks * kCellParameterRows; ++row) {
    add_multiple(stages.partials[row % kCellParameterRows], stages.partials[row], 1, p.channels);
  }
  Matrix(p.grad_parameters, 0, p.channels).write({0, kCellParameterRows}, stages.partials);
}

}  // namespace
}  // namespace refseg::cpu
