"""The tolerances of the error bounds and of `verify/`, each with its reason.

Limits on searches, and thresholds that only guide the matcher or a message, stand beside their code.

Counts are in units of roundoff: 2^-24 for float32. docs/bounds.md has the margins that they leave.
"""

PRECISION = {"float64": 53, "float32": 24, "tf32": 11, "float16": 11, "bfloat16": 8}
"""Significant bits. The unit roundoff is 2 to the minus that."""

ARITHMETIC = 4.0
"""One sum or product is off by 1. A kernel may also multiply by a rounded reciprocal, or fuse and reorder."""
FUNCTION = 16.0
"""Vectorised exp, log, tanh and erf are good to 3.5 ULPs, which is up to 7 units."""
ARGUMENT = 4.0
"""A function may scale its argument first, as in 2^(x log2 e), and so sees an argument that is slightly off."""
STRAIGHT = 0.1
"""Over a longer interval, a periodic function is not bounded by its values at the two ends."""
HALF_RESULT = 2.0
"""A 16-bit kernel computes in float32 and rounds its result once; twice that leaves a margin."""

DEFINITION = 2.0
"""Replaces any larger count between two float64 evaluations, where only rounded operands can differ."""
CONSTANT = 4.0
"""A constant may be typed to seven digits (0.1666667 is 3 units from 1/6) or be folded from a few others."""
FOLDED_WEIGHT = 8.0
"""A weight folded in float32 is rounded about four times, independently of the others in its dot product."""

DOT = 16.0
"""Times |W|·|x|. Honest sums of mixed signs reach 6, and TF32 starts at 170."""
SUM = 8.0
"""Times the sum of the magnitudes, for a reduction's partial sums in an order that we do not know."""
RANDOM_WALK = 2.5
"""Times sqrt(n) and the size of the partial sums: n roundings of either sign. That is ten standard deviations."""
DRIFT = 0.5
"""Times n and the sum, where equal terms all round the same way. This is the worst that a sequential sum can do."""
MEASURED = 2.0
"""Times an error that was measured on another honest evaluation."""
SHORT_SUM = 64
"""Up to this many terms, the worst case is small enough to grant without looking at the data."""
FLAT_SHARE = 0.25
"""An operand is flat when this share of its elements is next to a nearly equal one."""
INDEPENDENT = 1.5
"""Times the root of the summed squares of incoming errors. Summing them outright would compound by sqrt(n) a layer."""
ONE_PASS_VARIANCE = 64.0
"""E[x²] - E[x]² is honest while the mean is within 8 standard deviations. Beyond that, it is the kernel's fault."""

PERTURBATION = 4.0
"""How far the inputs of an opaque call are moved, on top of their own error."""
PERTURBED_RUNS = 4
"""Random replays. With the median response as a floor, more of them change little."""
RESPONSE = 4.0
"""Times the largest response to those few replays, which stand in for all possible ones."""
OPAQUE = 32.0
"""Times an opaque result's own and typical size. Nothing is known of its inner terms."""

SCREEN = 8.0
"""Native and ONNX Runtime results this close, relative to the size of what was summed, need no third opinion."""
EMULATION = 4.0
"""Tensor cores truncate as they accumulate, so an emulation may miss the ordinary bound by this factor..."""
EMULATION_GAIN = 20.0
"""...provided that it comes this many times closer than the plain evaluation."""
RECURRENT_GAIN = 1.5
"""How much closer an emulation must bring a recurrent layer. Once a state rounds the other way, all later ones may."""
VACUOUS = 0.1
"""A bound above this fraction of an element's own and typical size checks nothing."""
MOSTLY = 0.5
"""With more than this share of vacuous bounds, agreement does not show that a fragment is right."""

# Gradients and updates

GRADIENT_SCREEN = 16.0
"""Times a gradient's own and typical size. The root of the number of terms is added, up to..."""
MOST_GRADIENT_SCREEN = 256.0
"""...this. Gradients that are further apart are looked at again in float64."""
GRADIENT_EMULATION_GAIN = 8.0
"""How much closer narrowed operands must bring a gradient. Ties, which a kernel may round either way, leave 1/50."""
NOISE_LEFT = 2.0**-12
"""Of the rounding noise measured in float32, the share that a float64 run may still have. It has 2^-29."""
SATURATED = 2.0**-44
"""What float64 loses of a derivative such as 1 - y², relative to the slope y/x that the values' sizes suggest."""
LOPSIDED = 64.0
"""A kernel is suspect when its rounding error is this many times the other side's."""

STEP = 2.0**-20
"""A central difference in float64 over this relative step is good to 1e-9."""
LONGER_STEP = 2.0**-16
"""Over this one a derivative stays the same, while the slope of a jump or of float32's rounding falls to 1/16."""
SHORT_STEP = 2.0**-28
"""The same, good to 1e-7, where all elements move at once and hardly one may cross a kink."""
KINK = 2.0**-8
"""An element whose second difference is above this share of its first lies at a kink or a tie."""
NUDGE = 2.0**-10
"""Moves values off ties and kinks by far more than rounding could move them back."""

VISIBLE = 1e-4
"""A relative gap between outputs or whole gradients from which people start to ask."""
UNRECORDED = 1e-3
"""The same between a model's own backward pass and its recorded calls', which differ only in the order of sums."""
FAINT = 1e-2
"""A parameter's gradient below this share of the largest may be nothing but rounding, and is measured against that."""
TELLING = 0.9
"""A real upstream gradient stands in for a dense one if this share of it is not faint beside its typical size..."""
TELLING_IF_LINEAR = 0.1
"""...or this share, for a linear call. A ReLU and a pooling together leave about that."""

UPDATE = 64.0
"""Times the largest update so far: a dozen operations on each side, and moments that carry earlier steps' errors."""
BIAS_CORRECTION = 2.0
"""Times 1 / (1 - beta). Kept in float32, 1 - beta^t loses that many units."""
WEIGHT = 8.0
"""Times the weight, which decay and update each round, on both sides."""
CLIP_GUARD = 1e-6
"""torch adds this to the norm that it divides by when it clips, and Paddle does not."""
SCHEDULED = 1e-6
"""Of a schedule's peak. One side may keep its rate in float32, or start its warm-up at 1e-8 where the other has 0."""
NO_RATE = 1e-9
"""The same where the peak is not known: a learning rate this small stands for zero."""
SPREAD = 64.0
"""Times the drift that a few units in the starting weights cause. It is one sample of a chaotic quantity."""

# Converted weights

FRESH_INPUT = 16.0
"""Times the gap that the comparison passed: how much further apart two models' outputs may be on another input."""
OTHER_MODE = 1e-2
"""The same gap in a mode that was not compared. A small batch's own statistics magnify rounding."""
INITIALISATION = 1e-6
"""The chance that a model with the same initialisers as the other gets any finding from `--init`."""
HALF_ROUNDING = 2.0**-7
"""One side may hold the same constant, or the same limit of a distribution, in 16 bits."""

# Whole runs

LAST_BITS = 2.0**-20
"""Two runs this close, relative to their values' size, leave no room for a fault in a part that was not judged."""

READOUT = 1e-4
"""A number read from a tensor carries that run's rounding into the argument that it becomes."""

NOISE = 2.0**-22
"""The least relative gap that counts as coming into a region."""

UNJUDGED_GAIN = 64
"""What a part that could not be judged may do to an incoming difference without raising doubt."""

FAILED_GAIN = 8
"""The same between live models, where a replay should have worked. A wrong epsilon gives 15 or more."""

CANCELLED = 1e-12
"""What float64 leaves of a difference that cancels."""

COLLAPSE = 1e-2
"""A difference that cancels shrinks to this share of itself within one region."""

RESOLVED = 16.0
"""Times its bound. A smaller gap moves a jump by less than the bound excuses, so equal jumps prove nothing."""

HELPS = 2
"""A change that shrinks a difference by this factor is a part of its cause."""

FIX_GAIN = 4
"""A fix must shrink a difference by this factor, not just stay within a bound that was wide all along."""

PLAINLY_WRONG = 0.01
"""Of an element's own and typical size. A search reports no smaller gap to float64 or to another library."""
WELL_CONDITIONED = 2.0**-13
"""A relative change of the operands that must leave less than that gap. An honest kernel may square the condition."""

BEYOND_PRECISION = 0.05
"""Of the RMS size: more than bfloat16 loses, even in a deep network."""

LOGGED = 64
"""Units of roundoff between two logged values: what a few honest layers add up to."""

SIGMAS = 6
"""Two honest samples lie this many deviations apart about once in 500 million comparisons."""

CHANCE = 1e-8
"""A pattern of random draws that is less likely than this is no accident."""

SAME_RATE = 1e-5
"""Between two momenta that were measured from running statistics."""

RECOMPUTED = 2.0**-14
"""Relative to their size, how far ONNX Runtime's values may be from a golden run's before that is no rounding."""

UPDATES_ALIKE = 0.01
"""Of an update's size. Rounding gives far less over a few steps, and another rate or optimizer far more."""

TRANSLATION = 2e-5
"""Between an inference program and its translation: about ten times what rounding gives in a deep network."""

JITTERED = 16.0
"""Times what the last bits of the inputs do to an output. An optimised session rounds differently in every layer."""

HARM = 0.01
"""Of an output's RMS size. A clipped tensor that moves no output by this much, such as a mask, is no fault."""

LOST = 0.3
"""Of the RMS size, an error that leaves little of a signal. Healthy files of 4 and 8 bits stay below it."""

REQUANTISED = 2.0
"""Times the error of a file's own roundings. Fused integer kernels round at other places, and about as much..."""

INTEGER_KERNEL = 0.02
"""...and may also round to 8 bits an operand that the file leaves in float."""

CLAMPED = 2.0**-23
"""Converters to float16 let no weight become zero, and store up to this instead."""

SATURATION = 1.25
"""Times the error of a session whose integer sums are wide. A few saturated sums change the error by less."""

RESIDUAL = 0.25
"""In `explain`, a residual may typically be e to this times the jitter's..."""

OUTLIER = 6.0
"""...and at one element, this many times the largest jitter seen there."""

SHARED_FAULT = 100.0
"""How much closer two results of one faulty kernel are to each other than to the truth."""

IN_LINE = 0.9
"""The cosine below which two runs' steps of a bias are unrelated. Before a normalisation or a softmax its gradient is
pure rounding, which Adam scales up to full steps. A fault leaves the steps in line."""

GROWTH = 4.0
"""An accepted difference fails again at this many times its recorded size. Other inputs move a size by less."""

PARTED = 1e-3
"""Of an element's own and typical size. Two float64 runs this far apart differ, however wide their bounds are."""

PARTED_IN_16_BITS = 16.0
"""The same in units of roundoff, where a side casts to 16 bits on the way."""

ORDINARY = 64.0
"""Units of roundoff. A smaller gap between two float64 runs comes from rounded constants, and is not followed."""

OUTSIZED = 16.0
"""An element counts with at most this many times the typical size. A mask's fill value must not excuse a gap."""

SHRINKS = 4.0
"""Rounding shrinks by 2^29 in float64. A gap that stays within this factor of the native one is no rounding."""

TRIAL = 2e-5
"""A trial whose outputs are further apart is run again in float64. Two float32 runs of a deep model come near it."""

ROUNDED_CONSTANTS = 1e-7
"""What constants that one side holds in float32 leave of a gap in float64."""

CLEARED = 100.0
"""How many times the whole models' real gap a region's gap must move an output, to be a mere respelling."""

OWN_FLIPS = 4.0
"""Times what the last bits of its input do to a model's gradients. Two ResNet-50s are 0.8 to 1.9 times that apart."""
OWN_ROUNDING = 30.0
"""By how many times its own gap to float64 a stored trial's output may be apart from another model's."""
