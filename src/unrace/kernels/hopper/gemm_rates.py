"""Nanoseconds for each of the `Demands` in gemm_costs.py, fitted to an H200's times.

The columns are the persistent and the swapped kernel in 16 bits, and then the two in FP8.
"""

COSTS = {
    "dram_rows": (0.0358, 0.0314, 0.0309, 0.0317),
    "slow_dram_rows": (0.0452, 0.00689, 0.00139, 0.00655),
    "twice_fetched_rows": (0.00407, 0.00193, 0.005, 0.005),
    "l2_rows": (0.00901, 0.00574, 0.00664, 0.0037),
    "direct_l2_rows": (0.00595, 0.000701, 0.00129, 0.000889),
    "misaligned_l2_rows": (0.00523, 0.0143, 0.00326, 0.00867),
    "mean_columns": (2.4, 2.0, 2.22, 2.0),
    "left_rows": (0.0749, 0.0312, 0.0756, 0.571),
    "right_rows": (0.988, 0.906, 0.61, 1.04),
    "written_rows": (0.259, 0.0133, 0.333, 0.0182),
    "fetched_rows": (0.0401, 0.0287, 0.0484, 0.0319),
    "misaligned_rows": (2.02, 0.51, 1.09, 0.795),
    "serial_blocks": (49.5, 29.5, 101.0, 42.8),
    "serial_columns": (0.588, 0.0406, 0.959, 0.331),
    "multicast_rows": (0.5, 0.144, 0.5, 0.15),
    "filled_rows": (3.5, 3.5, 3.5, 0.252),
    "round_trips": (1300.0, 1390.0, 1300.0, 921.0),
    "starts": (3090.0, 1670.0, 3040.0, 1600.0),
    "waves": (494.0, 1600.0, 154.0, 1330.0),
    "cluster_waves": (280.0, 101.0, 85.1, 27.1),
    "results": (9.06, 195.0, 13.5, 193.0),
    "last_results": (23.0, 2.13, 43.7, 3.42),
    "exchanged_results": (180.0, 187.0, 180.0, 180.0),
}
SHARPNESS = (13.9, 3.16, 3.54, 2.16)
