"""The report's headings and sentences."""

from handgrad.report.language import Text

SUMMARY = Text("Summary", "Итоги")
PLACE = Text(" on the {device} in {precision}", " на {device} в {precision}")
FASTER = Text("{ratio} times as fast as {other} ({ms} ms)", "быстрее ({ratio}×), чем {other} ({ms} мс)")
SLOWER = Text("{ratio} times slower than {other} ({ms} ms)", "медленнее ({ratio}×), чем {other} ({ms} мс)")
PRECISIONS_DIFFER = Text("the precisions differ ({ours} against {theirs})", "точность разная ({ours} против {theirs})")
ARITHMETIC_DIFFERS = Text("it does {share} times the arithmetic", "отношение объёмов арифметики равно {share}")
FASTEST = Text(
    "{setting}: the fastest hand-derived step is {backend}, at {ms} ms. Against the fastest autodiff, it is "
    "{comparison}.",
    "{setting}: самый быстрый шаг с выведенным вручную градиентом — у {backend}, {ms} мс. В сравнении с лучшим "
    "автодифференцированием он {comparison}.",
)
EAGER = Text("torch{place} is {comparison}.", "torch{place} {comparison}.")
NOT_TIMED = Text(
    "{missing} of the {rows} rows could not be timed; “Missing rows” says why.",
    "Не удалось измерить строк: {missing} из {rows}; причины — в разделе «Пропущенные строки».",
)

NETWORK = Text("The network", "Сеть")

CHECK = Text("Gradient check", "Проверка градиентов")
SIZE = Text("{size} is {net} at batch {batch}", "«{size}» — {net}, пакет {batch}")
CHECK_METHOD = Text(
    "Each number is the largest ‖result − reference‖ / ‖reference‖ over the loss and the gradients, against float64 "
    "on the same rounded inputs. The sizes: {sizes}. Under “one tile”, only the first, the last or one random tile "
    "of 128 rows of the large batch carries any error, so a dropped tile cannot hide.",
    "Каждое число — наибольшее ‖результат − эталон‖ / ‖эталон‖ по функции потерь и градиентам; эталон вычислен во "
    "float64 на тех же округлённых входах. Размеры: {sizes}. В столбце «один блок» ошибку несёт только первый, "
    "последний или один случайный блок из 128 строк большого пакета, поэтому пропущенный блок не останется "
    "незамеченным.",
)
CHECK_BEFORE_TIMING = Text(
    "Every timed row was also compared with jax.grad at the timed size before it was timed: that is the summary's "
    "error column. torch-compile is checked only there, since it compiles anew for every size.",
    "Перед измерением каждая строка сверена ещё и с jax.grad на измеряемом размере: это столбец «ошибка» в итогах. "
    "torch-compile проверяется только там, так как компилируется заново для каждого размера.",
)

TIMINGS = Text("Ten timings", "Десять замеров")
TIMING_METHOD = Text(
    "Forward ends with the loss. Backward turns what forward saved into every gradient. The step is both, and may be "
    "fused into less than their sum; each is timed itself. Inputs start on the device. A sample is the mean of “calls” "
    "calls on one batch (on a GPU, on two copies of it in turn), waited for, and the spread is the samples' standard "
    "deviation over their mean. Each back end ran alone, in its own process. The first call includes compiling, or "
    "loading what an earlier run compiled.",
    "Прямой проход заканчивается функцией потерь. Обратный превращает сохранённое прямым во все градиенты. Шаг — это "
    "оба прохода; после слияния ядер он может быть короче их суммы, и каждое время измерено отдельно. Входы заранее "
    "лежат на устройстве. Замер — среднее по указанному числу вызовов на одном пакете (на GPU — на двух его копиях по "
    "очереди) с ожиданием результата; разброс — стандартное отклонение замеров, делённое на их среднее. Каждая "
    "реализация работала одна, в своём процессе. Первый вызов включает компиляцию или загрузку скомпилированного "
    "ранее.",
)
REPLAYED = Text(
    " On the GPU, these were timed as replays of a CUDA graph: {backends}.",
    " На GPU как повторы графа CUDA измерены: {backends}.",
)

RATES = Text("Achieved rates", "Достигнутые скорости")
RATES_METHOD = Text(
    "Each row is credited with its own arithmetic: the hand derivation's, or that of autodiff following the formula. "
    "So a derivation that saves work can have the shorter step and the lower rate. A term of a matmul counts as two "
    "operations, and an element of anything else as one. The bytes are the least that a step must move, each input "
    "read once and each result written once; the real traffic is higher.",
    "Каждой строке засчитана её собственная арифметика: ручного вывода или автодифференцирования, следующего формуле. "
    "Поэтому у экономного вывода шаг может быть короче, а скорость — ниже. Слагаемое произведения считается за две "
    "операции, элемент любой другой операции — за одну. Байты — наименьший обмен за шаг, когда каждый вход прочитан и "
    "каждый результат записан один раз; настоящий обмен больше.",
)

MISSING = Text("Missing rows", "Пропущенные строки")

MACHINE = Text("Hardware and versions", "Оборудование и версии")
MACHINE_WORDS = Text("part|found|system|none", "компонент|найдено|система|нет")
CPU = Text("{cpu}, {threads} threads, {size}", "{cpu}, потоков: {threads}, {size}")
GPU = Text("{gpu}, capability {capability}, {size}", "{gpu}, compute capability {capability}, {size}")
