"""How each cause leads to its paradox, by the cause's name. A page says this only where a control has confirmed it."""

from handgrad.report.language import Text

_FIXED = Text(
    "Each call pays for starting kernels or waking threads, however few rows it has. On a small batch that takes "
    "longer than the arithmetic, and the hardware stands idle.",
    "Каждый вызов тратит время на запуск ядер или пробуждение потоков, сколько бы строк ни было в батче. На малом "
    "батче это дольше самих вычислений, и вычислительные блоки простаивают.",
)
MECHANISMS = {
    "call-cost": Text(
        "Each operation passes through Python, the library's dispatcher and, on a GPU, a kernel launch. That takes "
        "microseconds at any size, so at a small size the time follows the number of operations, and not their "
        "arithmetic.",
        "Каждая операция проходит через интерпретатор Python, диспетчер библиотеки, а на видеокарте ещё и через "
        "запуск ядра. На это уходят микросекунды при любом размере данных, поэтому на малых размерах время "
        "определяется числом вызовов, а не объёмом вычислений.",
    ),
    "fixed-cost": _FIXED,
    "intercept": _FIXED,
    "dropout": Text(
        "A mask needs a random number for each element, which costs more than the multiplication that applies it.",
        "Для маски нужно случайное число на каждый элемент, а получить его дороже, чем выполнить само умножение.",
    ),
    "set-up": Text(
        "The first call compiles or loads its kernels and allocates memory, and later calls reuse all that. So "
        "timings must start after a warm-up.",
        "При первом вызове компилируются или загружаются ядра и выделяется память, а последующие вызовы пользуются "
        "готовым. Поэтому замеры нужно начинать после прогрева.",
    ),
    "queued": Text(
        "The call only puts the work into a queue, and returns at once. So wait before the clock stops, with "
        "torch.cuda.synchronize(), cudaDeviceSynchronize() or block_until_ready().",
        "Вызов лишь ставит работу в очередь и сразу возвращает управление. Поэтому перед остановкой таймера нужно "
        "вызвать torch.cuda.synchronize(), cudaDeviceSynchronize() или block_until_ready().",
    ),
    "copy": Text(
        "The bus between the host and the GPU is many times slower than the GPU's own memory, and this network does "
        "little arithmetic for each byte of x.",
        "Шина между процессором и видеокартой во много раз медленнее видеопамяти, а вычислений на каждый байт x в "
        "этой сети немного.",
    ),
    "alignment": Text(
        "Fast kernels load whole vectors and fill whole tiles. With rows of another length, they fall back to narrow "
        "loads, and part of each last tile is wasted.",
        "Быстрые ядра читают память целыми векторами и считают целыми тайлами. Если длина строки им не кратна, читать "
        "приходится мелкими порциями, а крайние тайлы заполняются не полностью.",
    ),
    "memory": Text(
        "The network does only a few operations for each number of x, so the step waits for memory, and faster "
        "arithmetic cannot shorten it.",
        "На каждое число из x приходится всего несколько операций, поэтому скорость упирается в память, и ускорение "
        "арифметики ничего не даёт.",
    ),
    "no-gradient-of-x": Text(
        "A layer's backward pass has two matmuls, one for the weights and one for its input. The input of the first "
        "layer is data and needs no gradient, so that layer has only one, as in the forward pass.",
        "На обратном ходе слою нужны два умножения: для градиента по весам и для градиента по входу. Вход первого "
        "слоя — это данные, градиент по ним не нужен, и у этого слоя остаётся одно умножение, как и на прямом ходе.",
    ),
    "default-accuracy": Text(
        "TF32 keeps 10 of the 23 bits of the fraction, and runs on the tensor cores. JAX uses it for fp32 arrays "
        "unless it is told not to, and PyTorch only if it is told to.",
        "В TF32 от 23 бит мантиссы остаётся 10, зато умножение идёт на тензорных ядрах. JAX включает этот режим для "
        "fp32 по умолчанию, а PyTorch — только по запросу.",
    ),
    "cache": Text(
        "The timing repeats one batch, which fits in the cache, so it is not read from memory again. Training on new "
        "batches would be slower.",
        "При замерах повторяется один и тот же батч; он помещается в кэш и повторно из памяти не читается. При "
        "обучении на новых батчах итерация будет дольше.",
    ),
    "arithmetic": Text(
        "Autodiff follows the formula as it is written. By hand, the formula can be rearranged first, which gives the "
        "same gradients with fewer operations.",
        "Autograd дифференцирует формулу в том виде, в каком она записана. Вручную формулу можно сначала "
        "преобразовать и получить те же градиенты за меньшее число операций.",
    ),
    "slower-product": Text(
        "The two libraries multiply matrices with different code, and one suits this processor better.",
        "Библиотеки умножают матрицы разным кодом, и один из них лучше оптимизирован под этот процессор.",
    ),
    "loop-order": Text(
        "In the order i, j, k, each addition waits for the last, and the second matrix is read down its columns, "
        "which misses the cache. NumPy does not loop in Python at all: it calls an optimised BLAS.",
        "При порядке циклов i, j, k каждое сложение ждёт предыдущего, а вторая матрица читается по столбцам, с "
        "промахами кэша. NumPy же вовсе не выполняет циклы на Python: он вызывает оптимизированную библиотеку BLAS.",
    ),
    "blocking": Text(
        "NumPy does not loop in Python: it calls an optimised BLAS, which uses vector instructions, and keeps blocks "
        "of the matrices in registers and in the cache.",
        "NumPy не выполняет циклы на Python: он вызывает оптимизированную библиотеку BLAS, которая использует "
        "векторные инструкции и держит блоки матриц в регистрах и кэше.",
    ),
    "products": Text(
        "WMMA is one portable interface for all tensor cores. cuBLAS has kernels that are tuned for each GPU, with "
        "instructions that WMMA does not offer.",
        "WMMA — единый переносимый интерфейс ко всем тензорным ядрам. В cuBLAS же ядра настроены под каждую "
        "видеокарту и используют инструкции, недоступные через WMMA.",
    ),
    "kernels": Text(
        "Our kernels do the bias, the activation and the sums together with the matmul, so there are fewer calls, and "
        "fewer values go to memory and back.",
        "В этих ядрах смещение, функция активации и суммирование объединены с умножением матриц, поэтому вызовов "
        "меньше, а промежуточные результаты реже проходят через память.",
    ),
}
