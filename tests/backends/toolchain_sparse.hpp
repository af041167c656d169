// The sparse matmul against three loops, in small whole numbers. It is called directly, since whether a network's step
// chooses it depends on the instruction set.

inline void check_sparse(Index rows, Index size_k, Index columns, bool is_transposed, bool add) {
    std::vector<float> left(rows * size_k), right(size_k * columns), result(rows * columns, 1.0f);
    for (float& value : left)
        value = std::rand() % 3 ? 0 : std::rand() % 19 - 9;
    for (float& value : right)
        value = std::rand() % 19 - 9;
    const auto view = [&](std::vector<float>& values, Index rows, Index columns) {
        return is_transposed ? Matrix(values.data(), columns, rows).T() : Matrix(values.data(), rows, columns);
    };
    const Matrix a = view(left, rows, size_k), b(right.data(), size_k, columns), out = view(result, rows, columns);
    Scratch scratch;
    multiply_sparse(scratch, a, b, out, add);
    for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < columns; ++j) {
            float sum = add;
            for (Index k = 0; k < size_k; ++k)
                sum += *a.at(i, k) * *b.at(k, j);
            if (sum != *out.at(i, j))
                std::abort();
        }
}

inline void check_sparse() {
    for (const bool is_transposed : {false, true}) {
        check_sparse(259, 67, 35, is_transposed, false);
        check_sparse(19, 1027, 9, is_transposed, true);
        check_sparse(17, 130, 203, is_transposed, true);
    }
}
