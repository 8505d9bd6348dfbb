"""Why something is left as it is. Code tells reasons apart by identity; the report words them."""

import enum


class Reason(enum.Enum):
    """A sentence about a site, with a `{}` for each detail, and then what the user could change."""

    def __init__(self, sentence: str, advice: str = "") -> None:
        self.sentence, self.advice = sentence, advice

    # Views and indices
    BOOLEAN_INDEX = "it indexes with a boolean mask"
    SCALAR_INDEX = "it indexes a scalar"
    EMPTY_PIECE = "one of its pieces may be empty"
    DATA_DEPENDENT_SLICE = "a slice's bounds depend on a tensor's contents"
    FLAT_ROLL = "it is rolled as one flat tensor"
    REINTERPRETED = "its bits are reinterpreted"
    STRIDED_WRITE = "it is written through a strided slice"
    WRITTEN_THROUGH = "it is written through `{}`"
    NO_RULE = "there is no rule for `{}`"

    # Operands
    BEYOND_KERNELS = "it is beyond the kernels: {}"
    INDEX_OVERWRITTEN = "an index is overwritten after it has been used"
    TWO_DEVICES = "its tensors are on different devices"
    INPUT_OVERWRITTEN = (
        "`{}` writes to one of its inputs after it has been read",
        "move the write before or after the whole attention",
    )
    UNREADABLE_DTYPE = "it reads a {} tensor"

    # Reading through operators
    COMPUTED_ONCE = "it is computed once, outside the kernel"
    WRITTEN_DETACHED = "it is changed in place through a detached view"
    WRITTEN_UNDER_NO_GRAD = "it is changed in place under no_grad"
    MAYBE_WRITTEN = "`{}` may change it in place"
    COMPLEX = "it computes with complex numbers"
    SHARED_INPUT = "something else reads the input of `{}`"
    READ_TOO_OFTEN = "it is read at more than {} places for each score"
    ODD_ARGUMENT = "`{}` takes a {}"
    OTHER_DROPOUT = "its dropout is not on the attention weights"
    NOISE_NEEDED = "its noise is needed as a tensor"
    FRACTIONS = "it is a range of fractions"
    LITERALS = "it is a table of literals"
    POWER = "it raises an integer to a general power"
    ZERO_DIVISOR = "an integer divisor is zero"
    FLOAT_REMAINDER = "it takes a floating-point remainder"
    FLOAT_QUOTIENT = "it rounds a floating-point quotient"
    BITS = "it does arithmetic on bits"
    MANY_PIECES = "it joins more than {} tensors"
    DENSE_INDICES = "its indices are a dense table"
    PICKED_BY_SCORE = "`{}` picks by score or by feature"
    SPECIAL_GRADIENT = "its table has a special gradient"
    REPEATED_INDICES = "repeated indices would need their own gradient"
    ODD_INDEX = "its index is not a plain list"
    PART_OF_ROWS = "its mask does not pick whole rows"
    SEVERAL_INDICES = "`{}` assigns by several indices"
    NOT_FLOAT = "its source is not a float"

    # Products and softmaxes
    OTHER_KEYS = "the softmax runs over more or other keys than the values are summed over"
    OTHER_REDUCTION = "`{}` does not reduce along the keys"
    DTYPE = "it computes in {}", "use float32, bfloat16 or float16"
    OTHER_AXIS = (
        "the softmax does not run over the keys that the values are summed over",
        "check the softmax's `dim`",
    )
    EMPTY_PRODUCT = "its product is over nothing"
    GATHERED_SCORES = "its scores are gathered by index"
    NO_KEY_SIDE = "the softmax does not run over one side of its product"
    ONE_COLUMN = "one column of its scores is read apart from the others"
    HEAD_SIZE = "its head size is past the limit of {}"
    LAST_BIT = "a mask or an index depends on the last bit of a logarithm"
    TALKING_HEADS = "its scores are mixed by a further product, as in talking heads"
    UNREADABLE_PRODUCT = "its product cannot be read"
    TANGLED = "its views are too tangled"
    FORWARD_MODE = "it runs under forward-mode differentiation, which the kernels lack"

    # Weights
    NO_PRODUCT = "its scores do not come from a product of queries and keys"
    SCORED_SINKS = "its extra softmax columns are scores of their own"
    SINGLE_WEIGHT = "a single weight is used outside its sum"
    SINGLE_SCORE = "a single score is used outside its softmax"
    TIE = (
        "`{}` turns on which score is exactly the maximum, and a kernel may round it otherwise",
        "leave a margin, as in `scores >= top - 1e-3`",
    )
    FLEX_STEP = "a kernel cannot take the step `{}` of its `score_mod` or `mask_mod`"
    MORE_WORK = "a kernel would take {:.1f} times the work, as when it computes scores again"

    # Cache writes
    OVERLAPPING_WRITES = "the two writes may touch the same elements"
    WRITTEN_FROM_ITSELF = "its source is a view of the cache itself"
    EMPTY_WRITE = "it writes nothing"
    TWO_NATIVE_WRITES = "PyTorch's own write takes one cache"
    SHARED_STORAGE = "another input shares the cache's storage"

    # What became of a softmax that is still there
    EMPTY = "it has no queries or no keys"
    STARTS_OUTSIDE = (
        "its scores come from outside the graph",
        "remove the graph break (TORCH_LOGS=graph_breaks shows it), or compile the whole attention",
    )
    ENDS_OUTSIDE = (
        "its {0} leave the graph: they are returned, or live across a graph break",
        "do not return the {0} (in transformers: output_attentions=False), nor break the graph",
    )
    STORED = (
        "its {0} are stored in the attribute `{1}`",
        "do not store them, or store only a statistic of them, such as a sum or a maximum",
    )
    MIXED_WEIGHTS = "its weights are mixed across heads by a further product"
    POSITIONS = "its scores come from no product of queries and keys, so a kernel only reads it"
    PREDICTED = "a linear layer predicts its scores, so there is no product of queries and keys"
    ONE_QUERY = "`{}` needs each weight of a single {}, which take little memory"
    OTHER_READER = "`{0}` needs its {1} too", "use the {1} only for this attention"
    UNTRACED = "{} through `{}`, which cannot be traced"
    RESHAPED = "{} through `{}`, and one of the tensors there has its shape changed in place"
    SUBCLASS = (
        "its tensors are a subclass (such as DTensor), sparse, nested or under vmap",
        "run attention on plain tensors (in tensor parallelism: use_local_output=True)",
    )
    ODD_TERMS = "its scores sum terms that are not plain products"
    MADE_BY = "its scores come from `{}`, and not from a product of queries and keys"
    NO_VALUES = "its result is not multiplied with values, so it is not attention"
    ROUTER = "it normalises the result of a linear layer, as a router does, so it is not attention"
    NO_SCORES = "it does not normalise a product of queries and keys, so it is not attention"
    NO_KERNEL = "no kernel can run it: {}"
    INTERNAL_ERROR = "attnfuse met an internal error there ({}: {})"


class Decline(Exception):
    """A rewrite cannot be proved safe, or would not pay."""

    def __init__(self, reason: Reason, *details: object) -> None:
        super().__init__(reason, *details)
        self.reason, self.details = reason, details
