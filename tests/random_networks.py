"""Small random networks. Each is a list of steps, and its backward pass is found by the chain rule, step by step."""

import random

import handgrad

SLOPES = {  # of the result `a` and the argument `z`
    "tanh": lambda ops, a, z: 1 - a**2,
    "sigmoid": lambda ops, a, z: a * (1 - a),
    "sin": lambda ops, a, z: ops.cos(z),
    "relu": lambda ops, a, z: ops.if_positive(z, 1, 0),
}
KINDS = [*["linear"] * 4, "tied", "twin", "function", "function", "+", "-", "*", "*", "slice", "join", "join", "scale"]
KINDS += ["row_sum", "root", "dropout", "outer", "groups"]


def placed(ops, d, cut, columns):
    """`d` at the columns `cut` of a matrix of zeros."""
    kept = list(range(columns)[cut])
    pieces = [d[:, kept.index(k) : kept.index(k) + 1] if k in kept else 0 * d[:, :1] for k in range(columns)]
    if cut.step == 1:
        pieces[kept[0] : kept[-1] + 1] = [d]
    return ops.join(*pieces) if len(pieces) > 1 else pieces[0]


def applied(ops, p, kind, args, detail):
    """A step's result, and a function from its gradient to those of the arguments and of the parameters."""
    a, b = args[0], args[-1]
    match kind:
        case "linear":
            w, bias = detail
            z = a @ p[w] + p[bias] if bias else a @ p[w]
            return z, lambda d: ([d @ p[w].T], {w: a.T @ d} | ({bias: ops.column_sum(d)} if bias else {}))
        case "tied":
            return a @ p[detail].T, lambda d: ([d @ p[detail]], {detail: d.T @ a})
        case "outer":
            u, v = detail
            return a @ (p[u] @ p[v]), lambda d: (
                [d @ p[v].T @ p[u].T],
                {u: (a.T @ d) @ p[v].T, v: p[u].T @ (a.T @ d)},
            )
        case "groups":
            w = p[detail]
            return ops.group_dot(a, w), lambda d: (
                [ops.join(d[:, :1] * w[:1], d[:, 1:] * w[1:])],
                {detail: ops.group_outer(a, d)},
            )
        case "scale":
            total = ops.row_sum if p[detail].shape[1] == 1 else lambda row: row
            return a * p[detail], lambda d: ([d * p[detail]], {detail: total(ops.column_sum(d * a))})
        case "function":
            result = getattr(ops, detail)(a)
            return result, lambda d: ([d * SLOPES[detail](ops, result, a)], {})
        case "root":
            return (1 + a**2) ** detail, lambda d: ([d * 2 * detail * a * (1 + a**2) ** (detail - 1)], {})
        case "dropout":
            return ops.dropout(a, 0.25, detail), lambda d: ([ops.dropout(d, 0.25, detail)], {})
        case "row_sum":
            return ops.row_sum(a) / a.shape[1], lambda d: ([d / a.shape[1] + 0 * a], {})
        case "slice":
            return a[:, detail], lambda d: ([placed(ops, d, detail, a.shape[1])], {})
        case "join":
            return ops.join(a, b), lambda d: ([d[:, : a.shape[1]], d[:, a.shape[1] :]], {})

    def gradients(d):
        pair = {"+": (d, d), "-": (d, -d), "*": (d * b, d * a)}[kind]
        return [ops.row_sum(g) if arg.shape[1] == 1 else g for g, arg in zip(pair, args, strict=True)], {}

    return {"+": a.__add__, "-": a.__sub__, "*": a.__mul__}[kind](b), gradients


class Recipe:
    def __init__(self, seed, sizes, layers):
        self.draw, self.sizes = random.Random(seed), sizes
        self.widths, self.steps, self.shapes = [self.draw.choice(sizes)], [], {}
        for _ in range(0 if layers else self.draw.randint(1, 7)):
            self.add_step(self.draw.choice(KINDS), self.pick())
        for _ in range(layers - 1):
            self.add_layer(len(self.steps))
        self.add_linear(len(self.steps), self.draw.choice([1, 1, *sizes]))
        used = {len(self.steps)}
        for place in range(len(self.steps), 0, -1):
            used |= set(self.steps[place - 1][1]) if place in used else set()
        self.steps = {place: step for place, step in enumerate(self.steps, 1) if place in used}
        self.shapes = {name: shape for name, shape in self.shapes.items() if repr(name) in repr(self.steps)}

    def pick(self):
        return self.draw.choice([len(self.steps), len(self.steps), self.draw.randrange(len(self.widths))])

    def parameter(self, *shape):
        self.shapes[name := f"p{len(self.shapes)}"] = shape
        return name

    def add(self, kind, args, detail, width):
        self.steps.append((kind, args, detail))
        self.widths.append(width)
        return len(self.steps)

    def add_linear(self, a, columns):
        w = self.parameter(self.widths[a], columns)
        return self.add("linear", [a], (w, self.parameter(columns) if self.draw.random() < 0.7 else None), columns)

    def add_layer(self, a):
        """A matmul and a function, on the path to the output. Some have a skip connection, or one more step."""
        width = self.widths[a] if (skips := self.draw.random() < 0.3) else self.draw.choice(self.sizes)
        self.add("function", [self.add_linear(a, width)], self.draw.choice([*SLOPES, "relu", "tanh"]), width)
        if skips:
            self.add("+", [a, len(self.steps)], None, width)
        if self.draw.random() < 0.3:
            self.add_step(self.draw.choice(KINDS[4:]), len(self.steps))

    def add_step(self, kind, a):
        choice, width, size = self.draw.choice, self.widths[a], self.draw.choice(self.sizes)
        matrices = [name for name, shape in self.shapes.items() if shape[1:] == (width,)]
        match kind:
            case "tied" if matrices:
                self.add(kind, [a], w := choice(matrices), self.shapes[w][0])
            case "twin":
                other = self.add("function", [a], "tanh", width) if choice([0, 1]) else a
                self.add("*", [self.add_linear(a, size), self.add_linear(other, size)], None, size)
            case "outer":
                self.add(kind, [a], (self.parameter(width, 1), self.parameter(1, size)), size)
            case "groups" if width > 3 and width % 2 == 0:
                self.add(kind, [a], self.parameter(2, width // 2), 2)
            case "scale":
                self.add(kind, [a], self.parameter(choice([1, width])), width)
            case "function" | "root" | "dropout":
                details = {"function": list(SLOPES), "root": [0.5, -0.5], "dropout": [0, 3]}[kind]
                self.add(kind, [a], choice(details), width)
            case "row_sum":
                self.add(kind, [a], None, 1)
            case "slice" if width < 20:
                first, last = sorted(self.draw.randrange(width) for _ in range(2))
                step = choice([1, 1, 2, 3, -1, -2])
                cut = slice(first, last + 1, step) if step > 0 else slice(last, first - 1 if first else None, step)
                self.add(kind, [a], cut, len(range(width)[cut]))
            case "join":
                self.add(kind, [a, b := self.pick()], None, width + self.widths[b])
            case "+" | "-" | "*":
                b = choice([place for place, other in enumerate(self.widths) if width == 1 or other in (1, width)])
                self.add(kind, [a, b], None, max(width, self.widths[b]))
            case _:
                self.add_linear(a, size)


def random_network(seed, sizes=(1, 2, 3, 6, 9), layers=0):
    """With no `layers`, its steps are joined at random, and it is shallow."""
    recipe = Recipe(seed, sizes, layers)

    def run(ops, p, x):
        values, pullbacks = {0: x}, {}
        for place, (kind, args, detail) in recipe.steps.items():
            values[place], pullbacks[place] = applied(ops, p, kind, [values[arg] for arg in args], detail)
        return values[place], pullbacks

    class Random(handgrad.Network):
        __doc__ = "\n".join(map(str, [recipe.shapes, *recipe.steps.items()]))
        n = recipe.widths[0]

        def shapes(self, n):
            return recipe.shapes

        def predict(self, f, p, x):
            return run(f, p, x)[0]

        def forward(self, ops, p, x, y):
            out, pullbacks = run(ops, p, x)
            return ops.row_sum((out - y) ** 2), (out - y, pullbacks)

        def backward(self, ops, p, x, saved, dloss):
            error, pullbacks = saved
            grads = {max(pullbacks): 2 * dloss * error}
            for place, pullback in reversed(pullbacks.items()):
                of_args, of_parameters = pullback(grads[place])
                for key, grad in (*zip(recipe.steps[place][1], of_args, strict=True), *of_parameters.items()):
                    grads[key] = grads[key] + grad if key in grads else grad
            return {name: grads[name] for name in recipe.shapes} | {"x": grads[0]}

    return handgrad.network(Random)
