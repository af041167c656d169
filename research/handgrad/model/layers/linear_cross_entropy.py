from handgrad import Layer, Matrices, Matrix, Ops, Saved, Shapes


class LinearCrossEntropy(Layer):
    """The head of a language model, with its loss. Each row's dout is its weight in the mean.

    z = x w                             dz = dout (softmax(z) − onehot(y))
    loss = log Σⱼ exp(zⱼ) − z_y         dw = xᵀ dz      dx = dz wᵀ
    """

    target = "labels"
    classes: int

    def shapes(self, n: int, classes: int = 256) -> Shapes:
        return {"w": (n, classes)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return x @ p["w"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        z, onehot = x @ p["w"], ops.one_hot(y, self.classes)
        top = ops.row_max(z)  # so that exp cannot overflow
        total = ops.row_sum(ops.exp(z - top))
        return ops.log(total) + (top - ops.row_sum(z * onehot)), ops.exp(z - top) / total - onehot

    def backward(self, ops: Ops, p: Matrices, x: Matrix, error: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
        dz = dout * error
        return dz @ p["w"].T, {"w": x.T @ dz}
