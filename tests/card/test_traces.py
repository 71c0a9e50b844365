from unrace.card.traces import Record, compare_runs


def launch(kernel, output, structs=b""):
    return Record(kernel, (1, 1, 1), kernel.encode(), structs, (0, output), (0, 3))


def test_an_autotuners_extra_launches_do_not_upset_the_pairing():
    outcome = compare_runs("", [[*[launch("tuned", 1)] * count, launch("racy", count)] for count in (2, 5)])
    found = outcome.divergence
    assert (found.kernel, found.position, found.parameters, found.certain) == ("racy", 3, (3,), True)


def test_two_fills_of_one_buffer_are_not_a_divergence_whatever_their_padding():
    runs = [[launch("fill", value, bytes([value, padding])) for value in (0, 1)] for padding in (7, 8)]
    outcome = compare_runs("", runs)
    assert outcome.stable and (outcome.compared, outcome.launches) == (2, 2)


def test_a_divergence_with_other_struct_bytes_is_not_certain():
    assert not compare_runs("", [[launch("add", run, bytes([run]))] for run in (1, 2)]).divergence.certain


def test_a_program_with_nothing_to_compare_is_not_stable():
    assert compare_runs("", [[launch("a", 1)], [launch("b", 1)]]).exit_code() == 3
    assert compare_runs("", [[], []]).exit_code() == 3
