"""Nanoseconds for each of the demands in costs.py, in 16 bits and in FP8, fitted to an H200's times."""

Rates = dict[str, dict[str, tuple[float, float]]]

PERSISTENT: Rates = {
    "dram": {
        "operand_rows": (0.0326, 0.032),
        "misaligned_rows": (0.00466, 0.003),
        "result_rows": (0.0295, 0.0161),
        "written_back_rows": (0.0166, 0.0106),
        "dropped_too_soon_rows": (0.00876, 0.00358),
        "refetched_rows": (0.012, 0.01),
    },
    "l2": {
        "unmerged_rows": (0.0101, 0.0145),
        "multicast_rows": (0.00154, 0.0121),
        "misaligned_rows": (0.00635, 0.005),
        "split_sector_rows": (0.00455, 0.003),
        "result_rows": (0.0099, 0.0148),
    },
    "tma": {"rows": (0.672, 0.295), "split_sector_rows": (1.01, 1)},
    "ring": {"round_trips": (690, 500), "cluster_trips": (222, 424)},
    "power": {"products": (14.6, 16.6)},
    "tensor_core": {
        "l2_rows": (0.000226, 0.000414),
        "blocks": (47.4, 81.8),
        "products": (11.7, 13.7),
        "products_among_others": (5.41, 4.6),
        "lacking_columns": (0.177, 0.498),
        "results": (18, 23.9),
    },
    "unhidden": {
        "starts": (2900, 3290),
        "ramp_rows": (0.00738, 0.012),
        "waves": (303, 34.5),
        "clusters": (196, 158),
        "last_results": (42.3, 33.1),
        "splits": (971, 840),
        "split_results": (1.37, 1.37),
        "misaligned_results": (10.1, 28.5),
        "copies": (1800, 1800),
        "copied_rows": (0.07, 0.07),
    },
    "maximum": {"sharpness": (4.73, 4.43)},
}
SWAPPED: Rates = {
    "dram": {
        "operand_rows": (0.0305, 0.0309),
        "misaligned_rows": (0.00494, 0.003),
        "result_rows": (0.00146, 0.00407),
        "written_back_rows": (0.00728, 0.00944),
        "dropped_too_soon_rows": (0.000241, 0.000967),
    },
    "l2": {
        "unmerged_rows": (0.0103, 0.00703),
        "multicast_rows": (0.00393, 0.008),
        "misaligned_rows": (0.00654, 0.006),
        "split_sector_rows": (0.00366, 0.004),
    },
    "tma": {"rows": (0.375, 0.194), "split_sector_rows": (0.688, 0.7)},
    "ring": {"round_trips": (1350, 1060)},
    "shared_memory": {"left_rows": (0.5, 0.353), "right_rows": (0.309, 1.55)},
    "warpgroup": {"steps": (28, 45), "columns": (0.0285, 0.73), "multicast_rows": (0.749, 0.65)},
    "unhidden": {
        "starts": (1000, 981),
        "ramp_rows": (0.0106, 0.0104),
        "first_rows": (0.318, 0.387),
        "waves": (1350, 974),
        "ctas": (429, 591),
        "short_stages": (10.1, 198),
        "accumulators": (5.69, 4.87),
        "result_rows": (0.0613, 0.0939),
        "lone_results": (200, 200),
        "splits": (162, 200),
        "split_results": (240, 190),
    },
    "maximum": {"sharpness": (2.91, 2.82)},
}
