"""The words for each cause, by its stored name. They may use a finding's facts."""

from typing import NamedTuple

from handgrad.report.language import Text


class Cause(NamedTuple):
    words: Text
    control: Text  # what is changed, in the imperative
    mechanism: Text  # a page gives this and the advice only where a control has confirmed the cause
    advice: Text


_FIXED_COST = Text(
    "a cost for each call, which does not grow with the rows",
    "постоянные накладные расходы на вызов, не зависящие от размера батча",
)
_WHY_FIXED = Text(
    "Each call pays for starting kernels or waking threads, however few rows it has. On a small batch that takes "
    "longer than the arithmetic, and the hardware stands idle.",
    "Каждый вызов тратит время на запуск ядер или пробуждение потоков, сколько бы строк ни было в батче. На малом "
    "батче это дольше самих вычислений, и вычислительные блоки простаивают.",
)
_WHY_ROUND = Text(
    "Fast kernels load whole vectors and fill whole tiles. With rows of another length, they fall back to narrow "
    "loads, and part of each last tile is wasted.",
    "Быстрые ядра читают память целыми векторами и считают целыми тайлами. Если длина строки им не кратна, читать "
    "приходится мелкими порциями, а крайние тайлы заполняются не полностью.",
)
_PAD = Text("Pad {what} to {padded}, or cut it to {cut}.", "Округлите {what} вверх до {padded} или вниз до {cut}.")
_WITHOUT_MATMULS = Text(
    "take away from each side the time of its matmuls alone",
    "вычитаем из обоих замеров время одних только матричных умножений",
)
CAUSES = {
    "call-cost": Cause(
        Text(
            "the cost of dispatching and launching the operations",
            "накладные расходы на вызов операций и запуск ядер",
        ),
        Text(
            "take away the time of this network at its smallest size, on one row",
            "вычитаем время той же сети минимального размера на батче из одной строки",
        ),
        Text(
            "Each operation passes through Python, the library's dispatcher and, on a GPU, a kernel launch. That "
            "takes microseconds at any size, so at a small size the time follows the number of operations, and not "
            "their arithmetic. On a CPU, a profile counts most of that time as part of each operation.",
            "Каждая операция проходит через интерпретатор Python, диспетчер библиотеки, а на видеокарте ещё и через "
            "запуск ядра. На это уходят микросекунды при любом размере данных, поэтому на малых размерах время "
            "определяется числом вызовов, а не объёмом вычислений. На процессоре профилировщик относит большую часть "
            "этого времени к самим операциям.",
        ),
        Text(
            "Use a larger batch, or a back end that makes fewer calls.",
            "Увеличьте батч или возьмите реализацию с меньшим числом вызовов.",
        ),
    ),
    "fixed-cost": Cause(
        _FIXED_COST,
        Text(
            "do {merged} batches in one call, and divide by {merged}",
            "обрабатываем {merged:батч/батча/батчей} за один вызов и делим время на {merged}",
        ),
        _WHY_FIXED,
        Text(
            "Use a larger batch. At this one, keep to the faster setting.",
            "Увеличьте батч, а на таком батче оставьте более быстрый вариант.",
        ),
    ),
    "dropout": Cause(
        Text("drawing and applying the dropout masks", "генерация и наложение масок dropout"),
        Text("set the dropout rate to 0", "обнуляем вероятность dropout"),
        Text(
            "A mask needs a random number for each element, which costs more than the multiplication that applies it.",
            "Для маски нужно случайное число на каждый элемент, а получить его дороже, чем выполнить само умножение.",
        ),
        Text(
            "Use a back end that draws the mask inside another kernel, such as cpp or triton.",
            "Возьмите реализацию, которая генерирует маску внутри другого ядра, например cpp или triton.",
        ),
    ),
    "intercept": Cause(
        _FIXED_COST,
        Text(
            "draw a line through the times at batch {twice} and {eightfold}, and take away its value at no rows",
            "проводим прямую через замеры на батчах {twice} и {eightfold} и вычитаем её свободный член",
        ),
        _WHY_FIXED,
        Text("Use a larger batch: its rows cost little.", "Увеличьте батч: время от этого почти не вырастет."),
    ),
    "set-up": Cause(
        Text(
            "work that a process does once, such as compiling or loading code",
            "разовая подготовка: компиляция и загрузка кода",
        ),
        Text(
            "step on other arrays of the same shapes first, and then time the first call on these",
            "делаем прогрев на других массивах того же размера и только потом замеряем первый вызов",
        ),
        Text(
            "The first call compiles or loads its kernels and allocates memory, and later calls reuse all that.",
            "При первом вызове компилируются или загружаются ядра и выделяется память, а последующие вызовы "
            "пользуются готовым.",
        ),
        Text(
            "Warm up before timing, and keep the shapes fixed.",
            "Делайте прогрев перед замерами и не меняйте размеры массивов.",
        ),
    ),
    "queued": Cause(
        Text("work that is still queued when the call returns", "асинхронное выполнение"),
        Text("wait for the result before the clock stops", "дожидаемся результата, прежде чем остановить таймер"),
        Text(
            "The call only puts the work into a queue, and returns at once. torch.cuda.synchronize(), "
            "cudaDeviceSynchronize() and block_until_ready() wait for that work.",
            "Вызов лишь ставит работу в очередь и сразу возвращает управление. Дождаться её окончания позволяют "
            "torch.cuda.synchronize(), cudaDeviceSynchronize() и block_until_ready().",
        ),
        Text("Wait for the result before the clock stops.", "Дожидайтесь результата, прежде чем остановить таймер."),
    ),
    "copy": Cause(
        Text("copying x from the host's memory", "копирование x из оперативной памяти в видеопамять"),
        Text("take away the time of that copy alone", "вычитаем время самого копирования"),
        Text(
            "The bus between the host and the GPU is many times slower than the GPU's own memory, and this network "
            "does little arithmetic for each byte of x.",
            "Шина между процессором и видеокартой во много раз медленнее видеопамяти, а вычислений на каждый байт x в"
            " этой сети немного.",
        ),
        Text(
            "Keep the data on the GPU, or copy the next batch during the step.",
            "Держите данные в видеопамяти или копируйте следующий батч во время итерации.",
        ),
    ),
    "alignment": Cause(
        Text("a size that is not round", "невыровненный размер"),
        Text(
            "interpolate between the round sizes {axis} = {below} and {axis} = {above}",
            "интерполируем время между выровненными размерами {axis} = {below} и {axis} = {above}",
        ),
        _WHY_ROUND,
        _PAD,
    ),
    "memory": Cause(
        Text("reading the inputs from memory", "чтение входных данных из памяти"),
        Text("take away the time of one such read", "вычитаем время однократного чтения этих данных"),
        Text(
            "The network does only a few operations for each number of x, so the step waits for memory, and faster "
            "arithmetic cannot shorten it.",
            "На каждое число из x приходится всего несколько операций, поэтому скорость упирается в память, и "
            "ускорение арифметики ничего не даёт.",
        ),
        Text("Store x in a narrower type.", "Храните x в более узком формате."),
    ),
    "no-gradient-of-x": Cause(
        Text(
            "the gradient of x, which training does not compute",
            "отсутствие градиента по входу x, который при обучении не нужен",
        ),
        Text("ask autograd for the gradient of x too", "запрашиваем у autograd ещё и градиент по x"),
        Text(
            "A layer's backward pass has two matmuls, one for the weights and one for its input. The input of the "
            "first layer is data and needs no gradient, so that layer has only one, as in the forward pass.",
            "На обратном ходе слою нужны два умножения: для градиента по весам и для градиента по входу. Вход первого"
            " слоя — это данные, градиент по ним не нужен, и у этого слоя остаётся одно умножение, как и на прямом "
            "ходе.",
        ),
        Text("Nothing needs changing.", "Менять ничего не нужно."),
    ),
    "default-accuracy": Cause(
        Text("JAX's default accuracy, which allows TF32", "то, что JAX по умолчанию умножает матрицы в TF32"),
        Text(
            "ask JAX for the highest accuracy, as handgrad does in fp32",
            "включаем в JAX полную точность, как это делает handgrad в режиме fp32",
        ),
        Text(
            "TF32 keeps 10 of the 23 bits of the fraction, and runs on the tensor cores. JAX uses it for fp32 arrays "
            "unless it is told not to, and PyTorch only if it is told to.",
            "В TF32 от 23 бит мантиссы остаётся 10, зато умножение идёт на тензорных ядрах. JAX включает этот режим "
            "для fp32 по умолчанию, а PyTorch — только по запросу.",
        ),
        Text(
            "Set the matmul precision in both libraries before comparing them.",
            "Перед сравнением явно задайте точность умножения в обеих библиотеках.",
        ),
    ),
    "cache": Cause(
        Text(
            "inputs and buffers that stay in cache from one call to the next",
            "то, что данные и буферы остаются в кэше между вызовами",
        ),
        Text(
            "take turns on {copies} copies of them",
            "перебираем по кругу {copies:набор/набора/наборов} данных, чтобы они не помещались в кэш",
        ),
        Text(
            "The timing repeats one batch, which fits in the cache, so it is not read from memory again. Training on "
            "new batches would be slower.",
            "При замерах повторяется один и тот же батч; он помещается в кэш и повторно из памяти не читается. При "
            "обучении на новых батчах итерация будет дольше.",
        ),
        Text(
            "Use sizes that fit the cache, and judge the speed on batches that change.",
            "Выбирайте размеры, при которых данные помещаются в кэш, а скорость оценивайте на меняющихся батчах.",
        ),
    ),
    "arithmetic": Cause(
        Text("arithmetic that the hand derivation saves", "меньшее число операций в выведенных вручную формулах"),
        Text(
            "take away autodiff's extra {extra} GFLOP, at its library's rate in a large matmul",
            "вычитаем время, за которое библиотека выполняет лишние {extra} GFLOP при умножении больших матриц",
        ),
        Text(
            "Autodiff follows the formula as it is written. By hand, the formula can be rearranged first, which gives"
            " the same gradients with fewer operations.",
            "Autograd дифференцирует формулу в том виде, в каком она записана. Вручную формулу можно сначала "
            "преобразовать и получить те же градиенты за меньшее число операций.",
        ),
        Text("Use the hand-derived gradient.", "Используйте градиент, выведенный вручную."),
    ),
    "slower-product": Cause(
        Text("a slower matmul in {library}", "более медленное умножение матриц в {library}"),
        Text(
            "take away from each side the time of its matmuls alone, for the arithmetic that both sides do; all the "
            "time of fused kernels counts as matmuls",
            "вычитаем из обоих замеров время матричных умножений в том объёме, который выполняют обе реализации; "
            "объединённые ядра считаем умножениями целиком",
        ),
        Text(
            "The two libraries multiply matrices with different code, and one suits these shapes and this processor "
            "better.",
            "Библиотеки умножают матрицы разным кодом, и один из них лучше подходит для таких размеров на этом "
            "процессоре.",
        ),
        Text("Use {other} at these shapes.", "На таких размерах используйте {other}."),
    ),
    "loop-order": Cause(
        Text(
            "the order of the loops, in which each sum waits for the last and b is read down its columns",
            "неудачный порядок циклов",
        ),
        Text("swap the two inner loops", "меняем местами два внутренних цикла"),
        Text(
            "In the order i, j, k, each addition waits for the last, and the second matrix is read down its columns, "
            "which misses the cache. NumPy does not loop in Python at all: it calls an optimised BLAS.",
            "При порядке циклов i, j, k каждое сложение ждёт предыдущего, а вторая матрица читается по столбцам, с "
            "промахами кэша. NumPy же вовсе не выполняет циклы на Python: он вызывает оптимизированную библиотеку "
            "BLAS.",
        ),
        Text("Put the loop over j innermost.", "Сделайте цикл по j самым внутренним."),
    ),
    "blocking": Cause(
        Text(
            "the lack of vectors and of blocks for registers and cache",
            "отсутствие векторизации и разбиения на блоки",
        ),
        Text("use the matmul of the cpp back end", "берём блочное умножение матриц из реализации cpp"),
        Text(
            "NumPy does not loop in Python: it calls an optimised BLAS, which uses vector instructions, and keeps "
            "blocks of the matrices in registers and in the cache.",
            "NumPy не выполняет циклы на Python: он вызывает оптимизированную библиотеку BLAS, которая использует "
            "векторные инструкции и держит блоки матриц в регистрах и кэше.",
        ),
        Text("Call a BLAS, or multiply in blocks.", "Вызывайте BLAS или умножайте матрицы по блокам."),
    ),
    "products": Cause(
        Text("the matmuls themselves", "скорость самого умножения матриц"),
        Text(
            "take away from each side its step on one bare layer, {layer}, which has the same arithmetic",
            "вычитаем из обоих замеров время итерации для одного слоя {layer} с тем же числом операций",
        ),
        Text(
            "Each back end has matmul kernels of its own. Those of cuBLAS are tuned for each GPU, with instructions "
            "that the portable WMMA does not offer.",
            "У каждой реализации свои ядра умножения. В cuBLAS они настроены под каждую видеокарту и используют "
            "инструкции, недоступные через переносимый интерфейс WMMA.",
        ),
        Text(
            "Use {other} where large matmuls take most of the step.",
            "Если большую часть итерации занимают крупные умножения, используйте {other}.",
        ),
    ),
    "kernels": Cause(
        Text("our own kernels", "специально написанные вычислительные ядра"),
        Text("run the same derivation under jax.jit", "выполняем те же формулы под jax.jit"),
        Text(
            "Our kernels do the bias, the activation and the sums together with the matmul, so there are fewer calls,"
            " and fewer values go to memory and back.",
            "В этих ядрах смещение, функция активации и суммирование объединены с умножением матриц, поэтому вызовов "
            "меньше, а промежуточные результаты реже проходят через память.",
        ),
        Text("Use {other}.", "Используйте {other}."),
    ),
    "padding": Cause(
        Text("a matmul whose sizes are not round", "матричное умножение с невыровненными размерами"),
        Text(
            "time the matmuls alone, such as {matmul}, and put their time at round sizes, {round_matmul}, in its place",
            "замеряем умножения отдельно (например, {matmul}) и подставляем их время при выровненных размерах "
            "({round_matmul})",
        ),
        _WHY_ROUND,
        _PAD,
    ),
    "power-of-two": Cause(
        Text("a size that is a multiple of a large power of two", "размер, кратный большой степени двойки"),
        Text(
            "interpolate between {axis} = {under} and {axis} = {over}",
            "интерполируем время между {axis} = {under} и {axis} = {over}",
        ),
        Text(
            "Rows that lie a large power of two apart fall into the same sets of the cache, and evict each other. "
            "Libraries also change kernels at such sizes.",
            "Строки, отстоящие друг от друга на большую степень двойки, попадают в одни и те же наборы кэша и "
            "вытесняют друг друга. Кроме того, на таких размерах библиотеки переключаются на другие ядра.",
        ),
        Text("Pad {what} to {padded}.", "Увеличьте {what} до {padded}."),
    ),
    "matmul-shape": Cause(
        Text("a matmul kernel that is slow at this shape", "низкая скорость ядра умножения при таких размерах матриц"),
        _WITHOUT_MATMULS,
        Text(
            "A library chooses its kernel, its tiles and its threads by the shape, so its rate does not change "
            "smoothly with the size.",
            "Библиотека выбирает ядро, размер тайла и число потоков по размерам матриц, поэтому её производительность"
            " меняется скачками.",
        ),
        Text(
            "Use the other size, or another back end at this one.",
            "Возьмите другой размер или, если нужен именно этот, другую реализацию.",
        ),
    ),
    "matmul-type": Cause(
        Text("a matmul that is slower in {precision}", "более медленное умножение матриц в формате {precision}"),
        Text(
            "time the matmuls alone in both types, and take those times away",
            "замеряем одни только умножения в обоих форматах и вычитаем это время",
        ),
        Text(
            "A narrow type is fast only where the hardware multiplies it and the library has a tuned kernel for that."
            " Otherwise each number is converted, or a plain loop runs.",
            "Узкий формат даёт ускорение, только если он поддерживается аппаратно и в библиотеке есть "
            "оптимизированное ядро. Иначе числа приходится преобразовывать или умножать простым циклом.",
        ),
        Text(
            "Use {other_precision} with this back end on this device.",
            "С этой реализацией на этом устройстве используйте {other_precision}.",
        ),
    ),
    "matmul-work": Cause(
        Text("matmuls that are both more and slower", "большее число матричных умножений и их меньшая скорость"),
        _WITHOUT_MATMULS,
        Text(
            "The derivation needs less arithmetic than autodiff, and its matmuls run at a higher rate too.",
            "В выведенных вручную формулах меньше операций, чем у autograd, и сами умножения выполняются быстрее.",
        ),
        Text("Use the hand-derived gradient.", "Используйте градиент, выведенный вручную."),
    ),
    "matmul-count": Cause(
        Text("the matmuls that each pass makes", "состав матричных умножений в каждом ходе"),
        _WITHOUT_MATMULS,
        Text(
            "The rule of two counts two matmuls backward for each one forward, at one rate. But the first layer needs "
            "no gradient of its input, and a transposed operand changes the rate.",
            "Оценка «вдвое» предполагает два умножения на обратном ходе на каждое умножение прямого, с той же "
            "скоростью. Но первому слою не нужен градиент по входу, а транспонирование операнда меняет скорость.",
        ),
        Text("Nothing needs changing.", "Менять ничего не нужно."),
    ),
    "matmul-threads": Cause(
        Text("matmuls that lose by more threads", "замедление матричных умножений с ростом числа потоков"),
        _WITHOUT_MATMULS,
        Text(
            "A small matmul gives each thread too little work to pay for waking it and waiting for it.",
            "В небольшом умножении на каждый поток приходится слишком мало работы, чтобы окупить его запуск и "
            "синхронизацию.",
        ),
        Text("Use fewer threads at this size.", "На таком размере используйте меньше потоков."),
    ),
    "fp16": Cause(
        Text("the handling of fp16", "особенности работы с fp16"),
        Text("run it in bf16, which is as narrow", "повторяем замер в bf16, формате той же ширины"),
        Text(
            "fp16 has a small range, so its values are scaled and checked. A processor may also have instructions for"
            " bf16 and none for fp16.",
            "У fp16 узкий диапазон, поэтому значения приходится масштабировать и проверять. К тому же процессор может"
            " поддерживать bf16, но не fp16.",
        ),
        Text("Use bf16.", "Используйте bf16."),
    ),
    "launches": Cause(
        Text("launching the kernels one by one", "запуск ядер по одному"),
        Text("replay the same kernels from a CUDA graph", "запускаем те же ядра через CUDA Graph"),
        Text(
            "The host needs longer to launch a small kernel than the GPU needs to run it, so the GPU waits.",
            "Процессор тратит на запуск небольшого ядра больше времени, чем видеокарта на его выполнение, и "
            "видеокарта простаивает.",
        ),
        Text(
            "Capture the step in a CUDA graph, or use a larger batch.",
            "Запишите итерацию в CUDA Graph или увеличьте батч.",
        ),
    ),
    "elementwise": Cause(
        Text("the work between the matmuls", "операции между матричными умножениями"),
        Text("run only the matmuls", "оставляем одни только матричные умножения"),
        Text(
            "Activations, sums, conversions and copies do little arithmetic, but each that is not fused with a matmul"
            " is a call and a pass over memory.",
            "В функциях активации, суммах, преобразованиях типов и копированиях мало вычислений, но без слияния с "
            "умножением каждая такая операция — это отдельный вызов и лишнее обращение к памяти.",
        ),
        Text(
            "Use the faster setting, or a back end that fuses this work, such as cpp or triton.",
            "Оставьте более быстрый вариант или возьмите реализацию со слиянием ядер, например cpp или triton.",
        ),
    ),
    "threading": Cause(
        Text("the way that the work is shared among threads", "распределение работы между потоками"),
        Text("run both sides on one thread", "повторяем оба замера в одном потоке"),
        Text(
            "A library decides by the size whether an operation gets several threads. Near that limit, waking them "
            "costs more than they save, or some stay idle.",
            "Библиотека решает по размеру данных, делить ли операцию между потоками. Вблизи порога их запуск не "
            "окупается или часть потоков простаивает.",
        ),
        Text("Try other numbers of threads at this size.", "Попробуйте на этом размере другое число потоков."),
    ),
    "warm-passes": Cause(
        Text("timing each pass by itself", "раздельный замер прямого и обратного хода"),
        Text(
            "time the two passes one after the other, as training runs them",
            "замеряем прямой и обратный ход подряд, как при обучении",
        ),
        Text(
            "A pass that is repeated finds its data in the cache, and its threads awake. In a step, each pass undoes "
            "that for the other.",
            "Когда повторяется один и тот же ход, его данные уже лежат в кэше, а потоки активны. В полной итерации "
            "ходы лишают друг друга этого преимущества.",
        ),
        Text("Judge the speed by the step.", "Оценивайте скорость по времени полной итерации."),
    ),
    "other-program": Cause(
        Text(
            "a step that is compiled to other kernels than its passes",
            "то, что итерация целиком компилируется в другие ядра, чем два хода по отдельности",
        ),
        Text(
            "make the step from the two compiled passes",
            "собираем итерацию из двух отдельно скомпилированных ходов",
        ),
        Text(
            "A compiler that sees the whole step fuses, orders and stores its values differently, for better or worse.",
            "Получив всю итерацию целиком, компилятор иначе объединяет и упорядочивает операции и иначе хранит "
            "промежуточные значения. Это может как ускорить, так и замедлить её.",
        ),
        Text(
            "Compile the step in whichever way is faster here: whole, or as two passes.",
            "Компилируйте итерацию тем способом, который здесь быстрее: целиком или двумя частями.",
        ),
    ),
}
