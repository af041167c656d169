"""For each built-in network and layer, the step of its derivation that an examiner would ask about.

The letters are those of the network's file, and so of the table of its steps.
"""

from handgrad.model import Network
from handgrad.report.document import Maths
from handgrad.report.language import Text
from handgrad.report.latex import plain

HARD_STEPS = {
    "1": Text(
        r"The input $x$ is also the target, but it is data, so no gradient goes to it by either path. ReLU passes the "
        r"gradient where $z > 0$, which is just where $h > 0$, so the backward pass does not need $z$.",
        r"Вход $x$ служит и целевым значением, но это данные, и градиент по нему не нужен. ReLU пропускает градиент "
        r"там, где $z > 0$, то есть ровно там, где $h > 0$, поэтому хранить $z$ для обратного хода не требуется.",
    ),
    "2": Text(
        r"Once its mask is drawn, dropout is a multiplication by constants. So the backward pass multiplies by the "
        r"same mask, and by the same factor $1/(1 - p)$, where $p$ is the share that is dropped. The mask of the input "
        r"enters only $dw_{1}$. The slope of tanh follows from its result: it is $1 - h^{2}$.",
        r"Когда маска выбрана, dropout — это умножение на константы. Поэтому на обратном ходе градиент умножается на "
        r"ту же маску и на тот же множитель $1/(1 - p)$, где $p$ — доля обнуляемых значений. Маска входа участвует "
        r"только в $dw_{1}$. Производная tanh выражается через его значение: $1 - h^{2}$.",
    ),
    "3": Text(
        r"The mean of the row is one more input of FC2, with the last row $c$ of $w_{2}$ as its weight. It depends on "
        r"no parameter, so it adds one row to $dw_{2}$, and only the other rows $u$ carry the gradient back to FC1.",
        r"Среднее по строке — ещё один вход слоя FC2, а его вес $c$ — последняя строка $w_{2}$. От параметров среднее "
        r"не зависит, поэтому оно лишь добавляет строку в $dw_{2}$, а в слой FC1 градиент идёт через остальные веса "
        r"$u$.",
    ),
    "4": Text(
        r"A hidden unit feeds every output, so its gradient is a sum over the outputs. The matmul "
        r"$d\mathrm{out}\,w_{2}^{\top}$ takes that sum. The slope of the sigmoid follows from its result: it is "
        r"$h \odot (1 - h)$.",
        r"Скрытый нейрон влияет на все выходы, поэтому градиент по нему — сумма по выходам. Её и вычисляет "
        r"произведение $d\mathrm{out}\,w_{2}^{\top}$. Производная сигмоиды выражается через её значение: "
        r"$h \odot (1 - h)$.",
    ),
    "5": Text(
        r"No activation stands between FC2 and FC3, and FC3 has one output. So the brackets can move: "
        r"$(s\,w_{2} + b_{2})\,v = s\,(w_{2}\,v) + b_{2}\,v$. A matrix-vector product replaces a matmul, and "
        r"$dw_{2} = t\,v^{\top}$ has rank one. That halves the arithmetic.",
        r"Между FC2 и FC3 нет нелинейности, а выход у FC3 один, поэтому скобки можно переставить: "
        r"$(s\,w_{2} + b_{2})\,v = s\,(w_{2}\,v) + b_{2}\,v$. Вместо умножения матриц остаётся умножение матрицы на "
        r"вектор, а градиент $dw_{2} = t\,v^{\top}$ имеет ранг 1. Операций получается вдвое меньше.",
    ),
    "6": Text(
        r"All $m$ groups use the same $w_{1}$ and $b_{1}$. A weight that is used several times gets the sum of the "
        r"gradients of its uses. So $dw_{1}$ and $db_{1}$ are summed over the groups, as well as over the batch.",
        r"Все $m$ групп используют одни и те же $w_{1}$ и $b_{1}$. Если вес входит в формулу несколько раз, градиенты "
        r"от всех вхождений складываются. Поэтому $dw_{1}$ и $db_{1}$ суммируются не только по батчу, но и по группам.",
    ),
    "7": Text(
        r"Both branches use FC1, so $dw_{1}$ and $db_{1}$ each have two terms. The second branch is linear into one "
        r"output, so its brackets can move: $(s\,w_{1} + b_{1})\,v = s\,(w_{1}\,v) + b_{1}\,v$. Its term of $dw_{1}$ "
        r"is then $t\,v^{\top}$, which has rank one. That halves the arithmetic.",
        r"Слой FC1 стоит в обеих ветвях, поэтому в $dw_{1}$ и $db_{1}$ по два слагаемых. Во второй ветви после него "
        r"нет нелинейности, а выход у сети один, так что скобки можно переставить: "
        r"$(s\,w_{1} + b_{1})\,v = s\,(w_{1}\,v) + b_{1}\,v$. Вклад этой ветви в $dw_{1}$ — матрица $t\,v^{\top}$ "
        r"ранга 1. Операций получается вдвое меньше.",
    ),
    "8": Text(
        r"Row $k$ of $w_{1}$ meets only group $k$ of $x$, and changes only column $k$ of $z$. So its gradient needs "
        r"only that group and that column of $dz$, and nothing is summed over the groups.",
        r"Строка $k$ матрицы $w_{1}$ умножается только на группу $k$ и влияет только на столбец $k$ матрицы $z$. "
        r"Поэтому для её градиента нужны лишь эта группа и этот столбец $dz$; суммирования по группам нет.",
    ),
    "9": Text(
        r"FC2 is used twice, and its first result $q$ is an input of its second use. So the gradient reaches "
        r"$w_{2} = [u;\;c]$ and $b_{2}$ by two paths, which are added: directly from $d\mathrm{out}$, and through $q$, "
        r"as $dr$. The second path passes the weight $c$ itself.",
        r"Слой FC2 применяется дважды, причём его первый результат $q$ снова подаётся ему на вход. Поэтому градиент "
        r"приходит к $w_{2} = [u;\;c]$ и $b_{2}$ двумя путями, и вклады складываются: напрямую от $d\mathrm{out}$ и "
        r"через $q$ в виде $dr$. Второй путь проходит через сам вес $c$.",
    ),
    "10": Text(
        r"Both halves of $x$ pass through the same FC1, so $dw_{1}$ and $db_{1}$ each have two terms. The halves have "
        r"different activations, so $dl$ has the slope of the sigmoid, and $dr$ has that of ReLU.",
        r"Обе половины $x$ проходят через один и тот же слой FC1, поэтому в $dw_{1}$ и $db_{1}$ по два слагаемых. "
        r"Функции активации у половин разные: в $dl$ входит производная сигмоиды, а в $dr$ — производная ReLU.",
    ),
    "11": Text(
        r"The $m$ shifted layers are the columns of one matrix, so one matmul computes them all. The weight "
        r"$w_{1}[i]$ stands in column $k$ at row $(i + k)\;\mathrm{mod}\;n$, so its gradient is the sum over those "
        r"$m$ places. That is why the gradient folds: each column is shifted back, and the columns are added.",
        r"Все $m$ сдвинутых слоёв — это столбцы одной матрицы, и вычисляются они одним умножением. Вес $w_{1}[i]$ "
        r"стоит в столбце $k$ в строке $(i + k)\;\mathrm{mod}\;n$, поэтому градиент по нему — сумма по этим $m$ "
        r"позициям. Значит, каждый столбец градиента нужно сдвинуть обратно, а затем столбцы сложить.",
    ),
    "12": Text(
        r"$z$ reaches the output by two paths, through the sigmoid and through the mean, so $dz$ has two terms. The "
        r"slope of a mean by each of its terms is one over their number.",
        r"Вектор $z$ влияет на выход двумя путями — через сигмоиду и через среднее, поэтому в $dz$ два слагаемых. "
        r"Производная среднего по каждому элементу равна единице, делённой на число элементов.",
    ),
    "13": Text(
        r"Each weight is used twice, in its own row and in the mirrored one, so its gradient has two terms. Fold $x$ "
        r"and $w_{1}$ about their middles, into sums and differences. The two layers are then "
        r"$x_{+}\,w_{+} + x_{-}\,w_{-}$ and $x_{+}\,w_{+} - x_{-}\,w_{-}$, which share two matmuls of half the size. "
        r"The backward pass unfolds the gradients of $w_{+}$ and $w_{-}$ into $dw_{1}$. At odd $n$, the middle column "
        r"is doubled in $x_{+}$, so the middle row of $w_{1}$ enters $w_{+}$ only once.",
        r"Каждый вес используется дважды — в своей строке и в отражённой, поэтому в его градиенте два слагаемых. "
        r"Разложим $x$ и $w_{1}$ на симметричную и антисимметричную части. Тогда два слоя дают "
        r"$x_{+}\,w_{+} + x_{-}\,w_{-}$ и $x_{+}\,w_{+} - x_{-}\,w_{-}$, и на оба хватает двух умножений половинного "
        r"размера. На обратном ходе $dw_{1}$ собирается из градиентов по $w_{+}$ и $w_{-}$. При нечётном $n$ средний "
        r"столбец в $x_{+}$ удваивается, поэтому средняя строка $w_{1}$ входит в $w_{+}$ только один раз.",
    ),
    "14": Text(
        r"Weighting the inputs and summing each group is a dot product for each group, with $w_{1}$ cut into $m$ rows. "
        r"A sum passes its gradient unchanged to each term. So the gradient of a weight is its own input times $dz$ of "
        r"its group, summed over the batch.",
        r"Умножение на веса и суммирование по группе — это скалярное произведение группы на свою часть $w_{1}$. Сумма "
        r"передаёт градиент каждому слагаемому без изменений, поэтому градиент по весу — это его вход, умноженный на "
        r"$dz$ его группы и просуммированный по батчу.",
    ),
    "15": Text(
        r"$h$ reaches the loss by two paths, through FC2 and through the penalty. So the penalty's slope "
        r"$\frac{2}{B}\,h$ is added to $d\mathrm{out}\,w_{2}^{\top}$, before the slope of the sigmoid is applied. The "
        r"gradients of FC2 do not change.",
        r"Вектор $h$ входит в функцию ошибок дважды: через FC2 и через штраф. Поэтому производная штрафа "
        r"$\frac{2}{B}\,h$ прибавляется к $d\mathrm{out}\,w_{2}^{\top}$ до умножения на производную сигмоиды. На "
        r"градиенты слоя FC2 штраф не влияет.",
    ),
    "16": Text(
        r"Smoothing is linear, so it can move from the batch to the weights: $\mathrm{smooth}(x)\,w_{3} = x\,S$, where "
        r"$S[i] = w_{3}[i] + w_{3}[i - 1] + w_{3}[i - 2]$. Both branches are then one matmul. The row $w_{3}[i]$ "
        r"enters three rows of $S$, so its gradient is $dS[i] + dS[i + 1] + dS[i + 2]$: the shifts go the other way. "
        r"In the steps and the code, $S$ is called smoothed. The plain formula gets $\mathrm{smooth}(x)$ by padding "
        r"$x$ with two columns of zeros, and adding two shifted slices of that to $x$.",
        r"Сглаживание линейно, поэтому его можно перенести с батча на веса: $\mathrm{smooth}(x)\,w_{3} = x\,S$, где "
        r"$S[i] = w_{3}[i] + w_{3}[i - 1] + w_{3}[i - 2]$. Тогда обе ветви считаются одним умножением. Строка "
        r"$w_{3}[i]$ входит в три строки $S$, поэтому градиент по ней равен $dS[i] + dS[i + 1] + dS[i + 2]$: сдвиги "
        r"идут в обратную сторону. В выводе и в коде матрица $S$ называется smoothed. В исходной формуле, чтобы "
        r"получить $\mathrm{smooth}(x)$, к $x$ дописывают два столбца нулей и прибавляют два сдвинутых среза.",
    ),
    "17": Text(
        r"The branches share no weights, so the gradient splits at FC3: the rows $u$ of $w_{3}$ carry it to the "
        r"sigmoid, and the rows $v$ to ReLU. The gradient of each layer then takes only its own columns of $x$, the "
        r"even or the odd ones, counted from 0.",
        r"Общих весов у ветвей нет, поэтому градиент разделяется на слое FC3: через строки $u$ матрицы $w_{3}$ он идёт "
        r"к сигмоиде, через строки $v$ — к ReLU. В градиент каждого слоя входят только его столбцы $x$, чётные или "
        r"нечётные (нумерация с нуля).",
    ),
    "18": Text(
        r"The four layers are the columns of one matrix, so one matmul computes them all, and column $j$ then gets its "
        r"own activation. Each slope follows from the result $h$: $[h > 0]$ for ReLU, $h\,(1 - h)$ for the sigmoid, "
        r"$1 - h^{2}$ for tanh, and $(1 - \vert h\vert )^{2}$ for softsign, since "
        r"$1 - \vert h\vert  = 1/(1 + \vert z\vert )$.",
        r"Четыре слоя — это столбцы одной матрицы: они вычисляются одним умножением, после чего к столбцу $j$ "
        r"применяется своя функция активации. Все производные выражаются через результат $h$: $[h > 0]$ для ReLU, "
        r"$h\,(1 - h)$ для сигмоиды, $1 - h^{2}$ для tanh и $(1 - \vert h\vert )^{2}$ для softsign, так как "
        r"$1 - \vert h\vert  = 1/(1 + \vert z\vert )$.",
    ),
}
_NORMALISATION = Text(
    r"The scale $r$ depends on every element of its row, so $dx$ has a term for that path too. It takes from $de$ its "
    r"part along $e$, since scaling a row does not change the result.",
    r"Множитель $r$ зависит от всех элементов строки, поэтому в $dx$ появляется ещё одно слагаемое. Оно вычитает из "
    r"$de$ составляющую вдоль $e$: от масштаба строки результат не зависит.",
)
_CENTRING = Text(
    r"Nor does adding a constant to a row change it, so the mean of $de$ is taken away too.",
    r"От сдвига строки на константу он тоже не зависит, поэтому из $de$ вычитается и среднее.",
)
_SKIP = Text(
    r"The skip connection adds $d\mathrm{out}$ to $dx$ unchanged.",
    r"Остаточная связь прибавляет $d\mathrm{out}$ к $dx$ без изменений.",
)
_LOW_RANK = Text(
    r"The product $a\,b$ is never formed, and $w$ is frozen, so no gradient of the size of $w$ is computed.",
    r"Произведение $a\,b$ не вычисляется, а матрица $w$ заморожена, поэтому градиент её размера не нужен.",
)
_RELU = Text(
    r"ReLU passes the gradient where its result is positive, so the backward pass needs only the results.",
    r"ReLU пропускает градиент там, где его результат положителен, поэтому для обратного хода достаточно выходов "
    r"слоёв.",
)
_SOFTMAX = Text(
    r"Softmax and cross-entropy are differentiated together, which gives the probabilities less the one-hot labels. "
    r"Subtracting the row's maximum changes neither of them, and keeps exp from overflowing.",
    r"Softmax и кросс-энтропия дифференцируются вместе: получается разность вероятностей и one-hot-меток. Вычитание "
    r"максимума по строке результата не меняет, но защищает exp от переполнения.",
)
_MASKS = Text(
    r"It needs no dropout mask either, because a result is positive only where it was kept.",
    r"Маски dropout тоже не нужны: положительным может быть только необнулённое значение.",
)
_OF_LAYERS = {
    "rms_norm": [_NORMALISATION],
    "layer_norm": [_NORMALISATION, _CENTRING],
    "swiglu": [_NORMALISATION, _SKIP],
    "gelu_mlp": [_NORMALISATION, _CENTRING, _SKIP],
    "lora": [_LOW_RANK],
    "narrow_mlp": [_RELU],
    "linear_cross_entropy": [_SOFTMAX],
}


def hard_step_maths(net: Network, language: str = "en") -> Maths:
    """It is empty for a network of one's own."""
    texts = [HARD_STEPS[str(net.source)]] if net.family == "variant" else []
    if net.family == "layer":
        texts = _OF_LAYERS[str(net.source)]
    if net.family == "mlp":
        has_relu = len(net.shapes) > 2
        texts = [_SOFTMAX] * (net.target == "labels") + [_RELU] * has_relu + [_MASKS] * (net.dropout_sites > 0)
    return Maths(" ".join(text.maths(language) for text in texts))


def hard_step(net: Network, language: str = "en") -> str:
    """In plain text, as for a comment in a program."""
    return plain(hard_step_maths(net, language))
