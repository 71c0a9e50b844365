"""Nanoseconds for each of the demands in costs.py, in 16 bits and in FP8, fitted to an H200's times."""

Rates = dict[str, dict[str, tuple[float, float]]]

PERSISTENT: Rates = {
    "dram": {
        "operand_rows": (0.0323, 0.0317),
        "misaligned_rows": (0.00352, 0.003),
        "result_rows": (0.0262, 0.0167),
        "written_back_rows": (0.0136, 0.0091),
        "dropped_too_soon_rows": (0.00627, 0.00311),
        "refetched_rows": (0.0107, 0.01),
    },
    "l2": {
        "unmerged_rows": (0.0108, 0.0139),
        "multicast_rows": (0.00592, 0.0122),
        "misaligned_rows": (0.00567, 0.005),
        "split_sector_rows": (0.0039, 0.003),
        "result_rows": (0.00961, 0.0113),
    },
    "tma": {"rows": (0.555, 0.297), "split_sector_rows": (0.953, 1)},
    "ring": {"round_trips": (682, 471), "cluster_trips": (193, 298)},
    "power": {"products": (12.9, 15.8), "l2_rows": (0.000173, 0.000396)},
    "tensor_core": {
        "blocks": (39.9, 87.5),
        "products": (11.1, 13.3),
        "products_among_others": (5.62, 4.76),
        "lacking_columns": (0.231, 0.493),
        "results": (26.3, 27.1),
    },
    "unhidden": {
        "starts": (2860, 3240),
        "ramp_rows": (0.0102, 0.0137),
        "waves": (297, 31.7),
        "clusters": (124, 122),
        "last_results": (45.6, 39.5),
        "splits": (917, 840),
        "split_results": (1.37, 1.37),
        "misaligned_results": (8.1, 18.7),
        "copies": (1800, 1800),
        "copied_rows": (0.07, 0.07),
    },
    "maximum": {"sharpness": (4.07, 4.18)},
}
SWAPPED: Rates = {
    "dram": {
        "operand_rows": (0.0304, 0.0309),
        "misaligned_rows": (0.00377, 0.003),
        "result_rows": (0.00167, 0.0045),
        "written_back_rows": (0.00632, 0.00871),
        "dropped_too_soon_rows": (0.00027, 0.000977),
    },
    "l2": {
        "unmerged_rows": (0.00969, 0.00691),
        "multicast_rows": (0.00556, 0.008),
        "misaligned_rows": (0.00694, 0.006),
        "split_sector_rows": (0.00342, 0.004),
    },
    "tma": {"rows": (0.333, 0.22), "split_sector_rows": (0.648, 0.7)},
    "ring": {"round_trips": (1350, 1090)},
    "shared_memory": {"left_rows": (0.497, 0.351), "right_rows": (0.383, 1.58)},
    "warpgroup": {"steps": (27.2, 45.4), "columns": (0.0328, 0.746), "multicast_rows": (0.696, 0.65)},
    "unhidden": {
        "starts": (810, 834),
        "ramp_rows": (0.0134, 0.0132),
        "first_rows": (0.277, 0.383),
        "waves": (1510, 1070),
        "ctas": (435, 609),
        "short_stages": (9.51, 209),
        "accumulators": (5.68, 5.1),
        "result_rows": (0.0565, 0.0884),
        "lone_results": (200, 200),
        "splits": (162, 200),
        "split_results": (222, 190),
    },
    "maximum": {"sharpness": (2.92, 3.07)},
}
