"""What makes the language recipe's models fast and lean, at the same loss."""

from trainlib.distributed.precision import InFp32 as InFp32
from trainlib.llm.linear import make_lean as make_lean
from trainlib.llm.packing import allow_packing as allow_packing
from trainlib.llm.packing import pack as pack
from trainlib.llm.packing import packed_inputs as packed_inputs
