from forerun.decoding.tree import DraftTree
from forerun.drafting.chain import source_chain
from forerun.drafting.lookup import Lookup


def drafted(lookup, length, tokens):
    lookup.begin(tokens, chain := DraftTree(tokens[-1]))
    source_chain("lookup", lookup, chain, length, set(), None)
    return chain.tokens[1:]


def test_the_longest_match_wins_over_the_latest():
    assert drafted(Lookup(), 3, [1, 2, 3, 10, 11, 12, 9, 3, 20, 21, 1, 2, 3]) == [10, 11, 12]


def test_nothing_is_drafted_after_a_new_token():
    assert drafted(Lookup(), 3, [1, 2, 1, 7]) == []


def test_the_reply_is_searched_as_it_grows_and_a_loop_is_followed_round():
    lookup = Lookup()
    assert drafted(lookup, 7, [1, 2, 5]) == []
    assert drafted(lookup, 7, [1, 2, 5, 6, 7, 5]) == [6, 7, 5, 6, 7, 5, 6]


def test_a_prediction_is_drafted_from_the_replys_first_token_and_not_past_its_end():
    assert drafted(Lookup([50, 51, 52]), 9, [1, 2, 50]) == [51, 52]


def test_after_an_edit_the_copy_goes_on_near_where_it_stood():
    prediction = [*range(100, 132), 8, 0, 88, *range(200, 230), 0, 77, 0, 99]
    lookup, reply = Lookup(prediction), [1, *prediction[:32]]
    drafted(lookup, 2, reply)
    assert drafted(lookup, 2, [*reply, 9, 0]) == [88, 200]
