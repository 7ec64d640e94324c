// Tensors as the kernels see them, and the checks that keep a bad argument from being a crash.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace steady {

inline void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

inline void require_index(int64_t index, int64_t size, const char* name) {
    if (index < 0 || index >= size) {
        throw std::out_of_range(std::string(name) + " is " + std::to_string(index) +
                                ", outside 0 to " + std::to_string(size - 1));
    }
}

template <class Number>
constexpr Number divide_up(Number size, std::type_identity_t<Number> piece) {
    return (size + piece - 1) / piece;
}

template <class Number>
constexpr Number round_up(Number size, std::type_identity_t<Number> piece) {
    return divide_up(size, piece) * piece;
}

constexpr int kAny = -1;

// Borrowed memory of up to three axes. Axes past the last have size 1.
struct View {
    uint8_t* data = nullptr;
    int rank = 0, item_bytes = 0;
    bool floating = false;
    int shape[3] = {1, 1, 1};
    int64_t strides[3] = {};  // in bytes
};

template <class T>
class Array : public View {
  public:
    Array() = default;

    // Throws unless `view` holds T in this shape, with nothing between the items of a row.
    Array(const View& view, const char* name, std::initializer_list<int> wanted) : View(view) {
        const auto fits = [](int want, int size) { return want == kAny || want == size; };
        const bool typed = item_bytes == sizeof(T) && floating == std::is_floating_point_v<T>;
        if (!typed || rank != int(wanted.size()) || !std::equal(wanted.begin(), wanted.end(), shape, fits)) {
            throw std::invalid_argument(
                std::string(name) + " must be " +
                describe(std::is_floating_point_v<T>, sizeof(T), wanted.begin(), wanted.size()) +
                ", not " + describe(floating, item_bytes, shape, rank));
        }
        if (shape[rank - 1] > 1 && strides[rank - 1] != item_bytes) {
            throw std::invalid_argument(std::string(name) + " must have a last stride of 1");
        }
    }

    T* at(int64_t row = 0, int64_t head = 0) const {
        return reinterpret_cast<T*>(data + row * strides[0] + head * strides[1]);
    }
    T& operator[](int64_t row) const { return *at(row); }

  private:
    static std::string describe(bool floating, size_t item_bytes, const int* sizes, size_t rank) {
        std::string text = (floating ? "float" : "int") + std::to_string(8 * item_bytes) + " [";
        for (size_t axis = 0; axis < rank; ++axis) {
            if (axis) text += ", ";
            text += sizes[axis] == kAny ? "any" : std::to_string(sizes[axis]);
        }
        return text + "]";
    }
};

using FloatArray = Array<float>;
using IntArray = Array<int32_t>;

// A count of live rows, read when the kernel runs.
struct Rows {
    IntArray count;
    int limit = 0;

    // The same rows, of which each of `buffers` must hold as many as are live.
    Rows within(std::initializer_list<View> buffers) const {
        Rows rows = *this;
        for (const View& buffer : buffers) rows.limit = std::min(rows.limit, buffer.shape[0]);
        return rows;
    }

    int live() const {
        require_index(count[0], int64_t(limit) + 1, "the count of live rows");
        return count[0];
    }
};

}  // namespace steady
