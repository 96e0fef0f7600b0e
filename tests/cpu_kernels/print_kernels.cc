// Prints every CPU kernel's results on fixed inputs, without XLA, so that builds for two processors can be compared.
#include <cstdio>
#include <random>

#include "argmax.h"
#include "attention.h"
#include "grouped_matmul.h"
#include "matmul.h"
#include "rows.h"

using namespace jaxspec;
using Values = std::vector<float>;

std::mt19937 bits;
Threads& threads = *new Threads(2);

Values Random(size_t count) {
  Values values(count);
  for (float& value : values) value = static_cast<int>(bits() % 4096 - 2048) / 1024.0f;
  return values;
}

template <typename Number>
void Print(const char* name, const std::vector<Number>& values) {
  std::printf("%s", name);
  for (double value : values) std::printf(" %.9g", value);
  std::printf("\n");
}

constexpr int kOutputs = 203;

template <int kInputs, typename Weights>
void Products(const char* name, const Weights& weights) {
  Values row(kInputs);
  TakeRow(weights, 77, kInputs, row.data());
  Print(name, row);
  for (int rows = 1; rows <= 25; ++rows) {
    Values x = Random(rows * kInputs), out(rows * kOutputs), temperatures(rows), scores(rows);
    std::vector<uint32_t> keys(2 * rows);
    std::vector<int32_t> ids(rows);
    for (uint32_t& key : keys) key = bits();
    for (int i = 0; i < rows; ++i) temperatures[i] = i % 3;
    Matmul(threads, ProductOf(threads, {x.data(), rows, kInputs}, weights), out.data());
    const ArgmaxOptions options{temperatures.data(), keys.data(), nullptr, kOutputs - 2, rows % 2 * 30.0f};
    Argmax(threads, ProductOf(threads, {x.data(), rows, kInputs}, weights), options, ids.data(), scores.data());
    Print(name, out), Print("scores", scores), Print("ids", ids);
  }
}

// `encode` turns random bits into a weight whose magnitude is below 2.
template <typename Weight, typename Encode>
void FloatProducts(const char* name, Encode encode) {
  constexpr int kInputs = 37;
  std::vector<Weight> matrix(kOutputs * kInputs), packed(CeilDiv(kOutputs, kPanel) * kPanel * kInputs);
  for (Weight& weight : matrix) weight.bits = encode(bits());
  PackPanels(threads, matrix.data(), kOutputs, kInputs, packed.data());
  Values scales = Random(kOutputs);
  for (float& scale : scales) scale /= 128;
  Products<kInputs>(name, Packed<Weight>{packed.data(), sizeof(Weight) == 1 ? scales.data() : nullptr, kOutputs});
}

// With three terms, it does not matter whether the two builds round an activation's tie in the same way.
template <int kBits, bool kIsFp4 = false>
void GroupedProducts(const char* name) {
  constexpr int kGroup = kIsFp4 ? kLargestFp4Group : kLargestGroup, kInputs = 2 * kGroup;
  constexpr int kGroupWords = 1 + kGroup * kBits / 32, kRowWords = 2 * kGroupWords;
  constexpr uint32_t kScale = kBits == 4 ? 0x3d000000 : 0x3b000000;
  std::vector<uint32_t> matrix(kOutputs * kRowWords), packed(CeilDiv(kOutputs, kPanel) * kPanel * kRowWords);
  for (uint32_t& word : matrix) word = bits();
  for (size_t i = 0; i < matrix.size(); i += kGroupWords) matrix[i] = kScale | (matrix[i] & (0x7fff00 | ((1 << kBits) - 1)));
  PackPanels(threads, matrix.data(), kOutputs, kRowWords, packed.data());
  Products<kInputs>(name, Grouped<kBits>{packed.data(), kOutputs, kGroup, 3, kIsFp4});
}

void Attend(int dim, int window) {
  constexpr int kWidth = 7, kHeads = 4, kKvHeads = 2;
  const int32_t table[] = {2, 0, 3, 1, 3, 0}, starts[] = {38, 0}, counts[] = {kWidth, 3};
  Values queries = Random(2 * kWidth * kHeads * dim), pages = Random(4 * 2 * kKvHeads * kPage * dim), out(queries.size());
  const Values sinks = Random(kHeads);
  Attention{queries.data(), pages.data(), table, starts, counts, nullptr, window ? sinks.data() : nullptr, out.data(), 2,
            kWidth, kHeads, kKvHeads, dim, dim, 3, window, 0.2f, true, false}
      .Run(threads);
  Print("attention", out);
}

int main() {
  FloatProducts<Float32>("float32", [](uint32_t word) { return word % 999 / 500.0f - 1; });
  FloatProducts<BFloat16>("bfloat16", [](uint32_t word) { return (word & 0x81ff) | 0x3e00; });
  FloatProducts<Float16>("float16", [](uint32_t word) { return word & 0xbfff; });
  FloatProducts<Int8>("int8", [](uint32_t word) { return static_cast<int8_t>(word); });
  GroupedProducts<4>("4-bit"), GroupedProducts<8>("8-bit"), GroupedProducts<4, true>("FP4");
  for (int dim : {10, 64}) Attend(dim, 0), Attend(dim, 20);
  Values x = Random(86), other = Random(86), out(43);
  Normalise(x.data(), other.data(), 43, 1e-5f, out.data()), Print("normalise", out);
  for (bool gelu : {false, true}) Gate(x.data(), 43, gelu, out.data()), Print("gate", out);
  Rotate(x.data(), other.data(), other.data() + 43, 19, 43, out.data()), Print("rotate", out);
}
