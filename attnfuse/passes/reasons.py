"""Why something is not fused. Code compares the members; only the report uses their text."""

import enum


class Reason(enum.Enum):
    """A sentence for the user, with a `{}` for each detail, and then what the user could change.

    The sentence names its subject, and uses PyTorch's terms.
    """

    def __init__(self, sentence: str, advice: str = "") -> None:
        self.sentence, self.advice = sentence, advice

    # Views and indices
    BOOLEAN_INDEX = (
        "a tensor is indexed with a boolean mask, so the result's size depends on the data"
    )
    SCALAR_INDEX = "a tensor with no dimensions is indexed"
    EMPTY_PIECE = "a tensor is built from parts, and one of the parts may be empty"
    DATA_DEPENDENT_SLICE = "the start or end of a slice depends on the values in a tensor"
    FLAT_ROLL = ("`roll` is called without `dims`", "pass `dims` to `roll`")
    REINTERPRETED = "a tensor's bits are read as another dtype, as by `view(dtype)`"
    STRIDED_WRITE = "a tensor is assigned to through a slice with a step, as in `x[::2] = y`"
    WRITTEN_THROUGH = "a tensor is changed in place through a view that `{}` made"
    NO_RULE = "attnfuse has no rule for `{}`"

    # Operands
    BEYOND_KERNELS = "the kernels do not support this attention: {}"
    INDEX_OVERWRITTEN = "an index tensor is changed in place after the attention has used it"
    TWO_DEVICES = "the attention's tensors are on different devices"
    INPUT_OVERWRITTEN = (
        "`{}` changes an input of the attention in place, after that input has been read",
        "move the write before or after the whole attention",
    )
    UNREADABLE_DTYPE = "the kernels cannot read a {} tensor"

    # Reading through operators
    COMPUTED_ONCE = "this tensor is cheaper to compute once, outside the kernel"
    WRITTEN_DETACHED = "a tensor is changed in place through the result of `detach`"
    WRITTEN_UNDER_NO_GRAD = "a tensor that needs a gradient is changed in place under no_grad"
    MAYBE_WRITTEN = "`{}` may change one of the attention's tensors in place"
    COMPLEX = "the kernels do not compute with complex numbers"
    SHARED_INPUT = "other code also reads the input of `{}`"
    READ_TOO_OFTEN = "each score needs more than {} elements of the same tensor"
    ODD_ARGUMENT = "`{}` has an argument of type {}, which the kernels do not support"
    OTHER_DROPOUT = "dropout is applied to something other than the attention weights"
    NOISE_NEEDED = "the random numbers are needed as a whole tensor"
    FRACTIONS = "`arange` has a start or a step that is not an integer"
    LITERALS = "a tensor is made from a list of Python numbers"
    POWER = "an integer is raised to a power that the kernels do not support"
    ZERO_DIVISOR = "an integer is divided by zero"
    FLOAT_REMAINDER = "the kernels do not support the remainder (`%`) of floats"
    FLOAT_QUOTIENT = "the kernels do not support a division of floats with rounding (`//`)"
    BITS = "the kernels do not support this bitwise operation on integers"
    MANY_PIECES = "more than {} tensors are concatenated"
    DENSE_INDICES = "a table is indexed by a tensor that is as large as the scores"
    PICKED_BY_SCORE = "the indices of `{}` depend on the scores, or differ from feature to feature"
    SPECIAL_GRADIENT = (
        "an embedding table has an option that changes its gradient, such as `padding_idx`"
    )
    REPEATED_INDICES = (
        "an assignment's indices may repeat, and the kernels cannot compute its gradient"
    )
    ODD_INDEX = "an assignment's index is empty or not 1-D, or its values have another dtype"
    PART_OF_ROWS = "an assignment's boolean mask does not select whole rows"
    SEVERAL_INDICES = "`{}` assigns with more than one index tensor"
    NOT_FLOAT = "the values that are written are cast from float64, or from or to an integer dtype"

    # Products and softmaxes
    OTHER_KEYS = "the softmax includes keys that the product with the values does not"
    OTHER_REDUCTION = "`{}` reduces a dimension other than the keys"
    DTYPE = (
        "the attention computes in {}, which the kernels do not support",
        "use float32, bfloat16 or float16",
    )
    OTHER_AXIS = (
        "the softmax does not run over the dimension that the product with the values sums over",
        "check the softmax's `dim`",
    )
    EMPTY_PRODUCT = "the queries and keys have a head size of 0"
    GATHERED_SCORES = "the scores are selected or reordered by an index tensor"
    NO_KEY_SIDE = "the softmax does not run over the rows or the columns of `q @ k.mT`"
    ONE_COLUMN = "one column of the scores is used separately from the other columns"
    HEAD_SIZE = "the head size is above the limit of {}"
    LAST_BIT = (
        "a mask or an index is computed from a logarithm, which a kernel may round differently"
    )
    TALKING_HEADS = "a second product mixes the scores before the softmax, as in talking heads"
    UNREADABLE_PRODUCT = (
        "attnfuse cannot tell which factors of the product are the weights and the values"
    )
    TANGLED = "attnfuse cannot follow this chain of views and reshapes"
    FORWARD_MODE = "the kernels do not support forward-mode differentiation"

    # Weights
    NO_PRODUCT = "the scores do not come from a product of queries and keys"
    SCORED_SINKS = (
        "extra columns are appended before the softmax, and they come from another product"
    )
    SINGLE_WEIGHT = "one attention weight is used separately from the rest of its row"
    SINGLE_SCORE = "one score is used separately from the rest of its row"
    TIE = (
        "`{}` tests whether a score is exactly the maximum, and a kernel may round "
        "scores differently",
        "compare with a margin, as in `scores >= top - 1e-3`",
    )
    FLEX_STEP = "the kernels do not support `{}` in a `score_mod` or `mask_mod`"
    MORE_WORK = "a fused kernel would do {:.1f} times the work of the original code"

    # States
    NO_STATE = "the weights are not a product of queries and keys, times a decay from key to query"
    STATE_IS_SLOWER = "at this length, carrying a state along the tokens would be slower"

    # Blocks of queries
    ROWS_MEET = "`{}` mixes its queries, so they cannot be taken a block at a time"

    # Cache writes
    OVERLAPPING_WRITES = "the two writes may change the same elements"
    WRITTEN_FROM_ITSELF = "the values that are written are a view of the same cache"
    EMPTY_WRITE = "the write has no elements"
    TWO_NATIVE_WRITES = "PyTorch's own operators write only one cache at a time"
    SHARED_STORAGE = "another input of the graph shares memory with the cache"

    # A softmax that is still in the graph
    EMPTY = "there are no queries or no keys"
    STARTS_OUTSIDE = (
        "the scores are computed outside the compiled graph",
        "remove the graph break (TORCH_LOGS=graph_breaks shows it), or compile the whole attention",
    )
    ENDS_OUTSIDE = (
        "the {0} leave the graph: they are returned, or used after a graph break",
        "do not return the {0} (in transformers: output_attentions=False), and remove graph breaks",
    )
    STORED = (
        "the {0} are stored in the attribute `{1}`",
        "do not store them, or store only a statistic of them, such as a sum or a maximum",
    )
    MIXED_WEIGHTS = "the weights are mixed across heads by another product"
    POSITIONS = (
        "the scores are not a product of queries and keys, so a kernel reads them as an input"
    )
    PREDICTED = "a linear layer predicts the scores, so there is no product of queries and keys"
    ONE_QUERY = (
        "`{}` needs each weight of a single {}, and those take too little memory to be worth fusing"
    )
    OTHER_READER = (
        "`{0}` also needs the {1} as a whole tensor",
        "if each query's row is computed on its own, large {1} run in blocks, which saves memory",
    )
    UNTRACED = "{} through `{}`, which attnfuse cannot trace"
    RESHAPED = "{} through `{}`, and one of its tensors has its shape changed in place"
    SUBCLASS = (
        "the tensors are a subclass (such as DTensor), sparse, nested or under vmap",
        "run attention on plain tensors (in tensor parallelism: use_local_output=True)",
    )
    ODD_TERMS = "the scores are a sum of terms that are not plain products of a query and a key"
    MADE_BY = "the scores come from `{}`, and not from a product of queries and keys"
    NO_VALUES = "the result of this softmax is not multiplied with values, so it is not attention"
    EDGE_LIST = "it attends along a list of edges, for which attnfuse has no kernel"
    BY_FEATURE = "each feature has its own factor, and that is not a decay under a causal mask"
    GATE = "it mixes only {} items, as a gate does, so it is not attention"
    ROUTER = (
        "this softmax follows a linear layer, as in a router of experts, so it is not attention"
    )
    NO_SCORES = (
        "the input of this softmax is not a product of queries and keys, so it is not attention"
    )
    NO_KERNEL = "no kernel can run this attention: {}"
    INTERNAL_ERROR = "attnfuse had an internal error here ({}: {})"


class Decline(Exception):
    """A rewrite cannot be proved safe, or would not pay."""

    def __init__(self, reason: Reason, *details: object) -> None:
        super().__init__(reason, *details)
        self.reason, self.details = reason, details
