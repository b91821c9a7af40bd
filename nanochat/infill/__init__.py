"""Filling a gap between two texts.

`gap.py` says what is asked for, and `filling.py` answers it. A bidirectional model searches the gap's length
(`length_search.py`), and a causal one writes the middle after reading both texts (`fill_in_middle.py`). Both complete
the words that the gap cuts (`edges.py`), and choose by one rule (`candidates.py`).

Gaps whose tokens are counted in advance are `templates.py`.
"""
