"""The derivation as parts of a document."""

import itertools

from handgrad.model import Network
from handgrad.report.derivation.hard_steps import hard_step_maths
from handgrad.report.derivation.steps import Derivation, Line, derive
from handgrad.report.document import Bullets, Maths, Paragraph, Part, Table
from handgrad.report.language import Text, formula

_HEADER = Text("line|forward ↓|shape|line|backward ↑|shape", "№|прямой ход ↓|размер|№|обратный ход ↑|размер")
_HOW_TO_READ = Text(
    r"Read the forward pass downwards, and then the backward pass upwards. Each backward line stands beside the "
    r"forward line that the chain rule turns into it. $da$ is $\partial L/\partial a$, the gradient of the loss $L$, "
    r"and has the shape of $a$. A gradient that has another name is spelt out.",
    r"Прямой ход читается сверху вниз, обратный — снизу вверх. Каждая строка обратного хода стоит рядом с той строкой "
    r"прямого, из которой она получается по правилу дифференцирования сложной функции. Запись $da$ означает "
    r"$\partial L/\partial a$ — градиент функции ошибок $L$; его размер совпадает с размером $a$. Если градиент "
    r"назван иначе, в строке указано, по какой величине он взят.",
)
_OF_A_LAYER = Text(
    r"$L$ is the loss of the model that holds the layer. The backward pass is given its gradient $d\mathrm{out}$.",
    r"$L$ — функция ошибок всей модели, в которую входит слой; градиент $d\mathrm{out}$ обратный ход получает извне.",
)
_UNDERIVED = Text(
    "This network has no forward and backward yet, so these are the lines of its plain formula.",
    "Методы forward и backward ещё не написаны, поэтому ниже приведена только исходная формула сети.",
)
_SIZES = Text("$B$ is the number of rows in the batch", "$B$ — число строк (примеров) в батче")
_RENAMED = Text("The lines spell some parameters in another way", "Некоторые параметры в формулах обозначены иначе")
_ALWAYS = Text(
    r"$a\,b$ is a matmul, and $a \odot b$ multiplies element by element. Functions and powers act on each element. A "
    r"single row or column is repeated to fit the other operand.",
    r"$a\,b$ — матричное произведение, $a \odot b$ — поэлементное. Функции и степени применяются поэлементно. Строка "
    r"или столбец при необходимости повторяются до размера второго операнда.",
)
_SUMS = Text(
    r"$i$ numbers the rows and $j$ the columns, from 0. So a sum over $i$ is one row, and a sum over $j$ is one "
    r"column.",
    r"Индекс $i$ нумерует строки, $j$ — столбцы, начиная с нуля. Сумма по $i$ даёт строку, сумма по $j$ — столбец.",
)
_MEANINGS = {
    "sigmoid": Text(r"$\sigma(z) = 1/(1 + e^{-z})$ is the sigmoid.", r"$\sigma(z) = 1/(1 + e^{-z})$ — сигмоида."),
    "if_positive": Text(
        r"A condition in square brackets, such as $[a > b]$, is 1 where it holds, and 0 elsewhere.",
        r"Условие в квадратных скобках, например $[a > b]$, равно 1 там, где оно выполнено, и 0 в остальных местах.",
    ),
    "slice": Text(
        r"Slices are as in NumPy: $a[{\colon}k]$ is the first $k$ rows, $a[{\colon}, k{\colon}]$ is the columns from "
        r"$k$ on, and $a[{\colon}{\colon}{-}1]$ is the rows in reverse.",
        r"Срезы записаны как в NumPy: $a[{\colon}k]$ — первые $k$ строк, $a[{\colon}, k{\colon}]$ — столбцы начиная с "
        r"$k$, $a[{\colon}{\colon}{-}1]$ — строки в обратном порядке.",
    ),
    "join": Text(
        r"$[a,\;b]$ puts matrices side by side, and $[a;\;b]$ puts one above the other.",
        r"$[a,\;b]$ — матрицы, записанные рядом, $[a;\;b]$ — одна над другой.",
    ),
    "shift": Text(
        r"$\mathrm{shift}_{s}(a)[i] = a[i - s]$ moves the rows down by $s$. A row that $a$ lacks is zeros.",
        r"$\mathrm{shift}_{s}(a)[i] = a[i - s]$ — сдвиг строк вниз на $s$; недостающие строки заполняются нулями.",
    ),
    "roll": Text(
        r"$\mathrm{roll}_{s}(a)[i, j] = a[i - s\,j, j]$ shifts column $j$ by $s\,j$ rows, which are counted modulo "
        r"their number. If $a$ has one column, each column of the result is a shift of that one.",
        r"$\mathrm{roll}_{s}(a)[i, j] = a[i - s\,j, j]$ — циклический сдвиг столбца $j$ на $s\,j$ строк (номер "
        r"строки берётся по модулю их числа). Если столбец в $a$ один, все столбцы результата — его сдвиги.",
    ),
    "group_dot": Text(
        r"$\mathrm{groupdot}(x, w)[i, k] = \sum_{j} x[i, k\,g + j]\,w[k, j]$ weights and sums each group of $g$ "
        r"columns.",
        r"$\mathrm{groupdot}(x, w)[i, k] = \sum_{j} x[i, k\,g + j]\,w[k, j]$ — взвешенная сумма по каждой группе из "
        r"$g$ столбцов.",
    ),
    "group_outer": Text(
        r"$\mathrm{groupouter}(x, dz)[k, j] = \sum_{i} x[i, k\,g + j]\,dz[i, k]$ is its gradient by the weights.",
        r"$\mathrm{groupouter}(x, dz)[k, j] = \sum_{i} x[i, k\,g + j]\,dz[i, k]$ — её градиент по весам.",
    ),
    "reshape": Text(
        r"$\mathrm{reshape}(w)$ has the numbers of $w$, row by row, in the shape of $dw$.",
        r"$\mathrm{reshape}(w)$ — числа из $w$, уложенные по строкам в матрицу того же размера, что $dw$.",
    ),
    "dropout_keep": Text(
        r"$\mathrm{mask}_{k}$ is 1 where dropout number $k$ keeps a value, and 0 elsewhere.",
        r"$\mathrm{mask}_{k}$ — маска dropout с номером $k$: 1 для оставленных значений и 0 для обнулённых.",
    ),
    "dropout": Text(
        r"$\mathrm{drop}_{k}(a)$ is $a$ times the mask of dropout number $k$, divided by the share that is kept.",
        r"$\mathrm{drop}_{k}(a)$ — матрица $a$, умноженная на маску dropout с номером $k$ и делённая на долю "
        r"оставляемых значений.",
    ),
    "one_hot": Text(
        r"$\mathrm{onehot}(y)$ has 1 in the column of each row's class, and 0 elsewhere.",
        r"$\mathrm{onehot}(y)$ содержит в каждой строке 1 в столбце её класса и 0 в остальных.",
    ),
    "cross_entropy": Text(
        r"$\mathrm{CE}(z, y)$ is the mean cross-entropy of the softmax of $z$.",
        r"$\mathrm{CE}(z, y)$ — средняя по батчу кросс-энтропия для softmax от $z$.",
    ),
}


def _table(derivation: Derivation, language: str) -> Table:
    def cells(number: int, line: Line) -> list[str]:
        return [str(number), formula(line.equation, language), formula(line.shape, language)]

    steps, rows = derivation.steps, []
    countdown = itertools.count(len(steps) + sum(len(step.backward) for step in steps), -1)
    for number, step in enumerate(steps, 1):
        backward = [cells(next(countdown), line) for line in reversed(step.backward)]
        pairs = itertools.zip_longest([cells(number, step.forward)], backward, fillvalue=["", "", ""])
        rows += [[*left, *right] for left, right in pairs]
    columns = 6 if any(step.backward for step in steps) else 3
    return Table(_HEADER.split(language)[:columns], [row[:columns] for row in rows], columns)


def derivation_parts(net: Network, language: str = "en") -> list[Part]:
    """Everything but the diagram, which a terminal cannot show."""
    derivation = derive(net)
    sizes = ", ".join(formula(equation, language) for equation in derivation.sizes)
    meanings = [_ALWAYS, _SUMS, *(text for op, text in _MEANINGS.items() if op in derivation.ops)]
    legend = [
        Maths(f"{'; '.join(filter(None, [_SIZES.maths(language), sizes]))}."),
        *(m.maths(language) for m in meanings),
    ]
    if renamed := ", ".join(formula(each, language) for each in derivation.renamed):
        legend.insert(1, Maths(f"{_RENAMED.maths(language)}: {renamed}."))
    legend += [_OF_A_LAYER.maths(language)] * bool(net.traced.passes)
    hard_step = hard_step_maths(net, language)
    return [
        *[Paragraph(hard_step)] * bool(hard_step),
        Paragraph((_HOW_TO_READ if net.traced.derivation else _UNDERIVED).maths(language)),
        _table(derivation, language),
        Bullets(legend),
    ]
