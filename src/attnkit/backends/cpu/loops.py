"""The forward, the backward and the probabilities, tile by tile."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from attnkit.backends.cpu import band, fused
from attnkit.backends.cpu.scores import Scorer, Scores, by_group, times
from attnkit.backends.cpu.tiling import Band, Block, Tile, Triangle, walk
from attnkit.problem import Gradients, Inputs, Outputs, Problem, Saved

LARGEST = {torch.float32: 2.0**20, torch.float64: 2.0**49}
"""Of an LSE. Beyond it, its rounding error passes 1/32, and would reach the merging of tiles and the backward."""


def forward(problem: Problem, inputs: Inputs[Tensor], outputs: Outputs[Tensor]) -> None:
    if outputs.row_max is not None:
        outputs.row_max.fill_(-torch.inf)
    if inputs.cu_seqlens_q is not None:
        spare = slice(int(inputs.cu_seqlens_q[-1]), None)
        outputs.out[..., spare, :], outputs.lse[..., spare, :] = 0, -torch.inf
        if outputs.lse_rest is not None:
            outputs.lse_rest[..., spare, :] = 0
    fuse = fused.takes(problem)
    with torch.autocast("cpu", enabled=False):
        for part, blocks in walk(problem, inputs, fuse):
            if not part.extent.queries:
                continue
            scorer = Scorer(problem, inputs, part)
            for block in blocks:
                for x, result in zip(outputs, _attend(scorer, block, fuse), strict=True):
                    if x is not None and result is not None:
                        part.of_queries(x)[..., block.rows, :] = result
    if outputs.lse_rest is None:
        void_coarse_rows(outputs, inputs.sinks)


def void_coarse_rows(outputs: Outputs[Tensor], sinks: Tensor | None) -> None:
    """Makes NaN of the rows whose LSE is too large to normalise them. Their gradients and probabilities follow."""
    out, lse, largest = outputs.out, outputs.lse, LARGEST[outputs.lse.dtype]
    low, high = lse.aminmax()
    if -largest <= low.item() and high.item() <= largest:
        return
    coarse = (lse.abs() > largest) & (lse != -torch.inf)
    if not coarse.any():
        return
    if sinks is not None:  # A sink that has a row to itself may have any size.
        coarse &= (lse != sinks) | out.any(-1, keepdim=True)
    out.masked_fill_(coarse, torch.nan)
    lse.masked_fill_(coarse, torch.nan)


def _attend(scorer: Scorer, block: Block, fuse: bool) -> Outputs[Tensor]:
    """The online softmax over one block's tiles."""
    q, sinks = scorer.q[..., block.rows, :], scorer.inputs.sinks
    tiles = block.tiles
    if fuse and sinks is None and isinstance(tiles, list) and len(tiles) == 1 and _is_fused(tiles[0]):
        return Outputs(*_fused(scorer, tiles[0]), None)
    # A sink is a first key with no value. The maximum starts finite, so that -inf is never subtracted from itself.
    first = q.new_full((*q.shape[:-1], 1), -torch.inf)
    if sinks is not None:
        first.copy_(scorer.part.of_scores(sinks))
    row_max = first.clamp_min(torch.finfo(q.dtype).min)
    row_sum = (first - row_max).exp_()
    total = q.new_zeros((*q.shape[:-1], scorer.problem.v_dim))
    for tile in tiles:
        if fuse and _is_fused(tile):
            out, lse = _fused(scorer, tile)
            new_max = torch.maximum(row_max, lse)
            tile_sum = (lse - new_max).exp_()
            tile_total = out.mul_(tile_sum)
        else:
            scores = scorer.scores(tile).values
            new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
            p = repeated(scores.sub_(new_max).exp_(), tile)
            tile_sum = p.sum(-1, keepdim=True)
            keep = scorer.keep_factors(tile)
            tile_total = times(p if keep is None else p.mul_(keep), scorer.v[..., tile.columns, :])
        rescale = (row_max - new_max).exp_()
        row_max, row_sum, total = new_max, tile_sum.addcmul_(row_sum, rescale), tile_total.addcmul_(total, rescale)
    return finished(total, row_max, row_sum)


def finished(total: Tensor, row_max: Tensor, row_sum: Tensor) -> Outputs[Tensor]:
    """The end of an online softmax, in place."""
    empty, log_sum = row_sum == 0, row_sum.log()
    lse = row_max + log_sum
    rest = (row_max - lse + log_sum).masked_fill_(empty, 0)
    return Outputs(total.div_(row_sum.masked_fill_(empty, 1)), lse, rest, row_max.masked_fill_(empty, -torch.inf))


def _is_fused(tile: Tile) -> bool:
    return tile.hidden is None or isinstance(tile, Band)


def _fused(scorer: Scorer, tile: Tile) -> tuple[Tensor, Tensor]:
    """One tile's output and LSE."""
    q, k, v = scorer.q[..., tile.rows, :], scorer.k[..., tile.columns, :], scorer.v[..., tile.columns, :]
    if tile.hidden is None:
        return fused.forward(q, k, v, scorer.problem.scale, isinstance(tile, Triangle))
    return band.forward(q, k, v, tile.hidden, scorer.problem.scale)


def backward(problem: Problem, inputs: Inputs[Tensor], saved: Saved[Tensor], gradients: Gradients[Tensor]) -> None:
    dtype = problem.lse_dtype
    # The gradient of a bias that does not broadcast gets one term for each element, so it needs no wider copy.
    exact = gradients.dbias if gradients.dbias is not None and gradients.dbias.shape == problem.score_shape else None
    sums: Gradients[Tensor] = Gradients._make(
        None if x is None else x.zero_() if x.dtype == dtype or x is exact else torch.zeros_like(x, dtype=dtype)
        for x in gradients
    )
    fuse = fused.takes(problem) and saved.dlse is None
    with torch.autocast("cpu", enabled=False):
        for scorer, block, mine in _backward_blocks(problem, inputs, saved, fuse):
            _add_gradients(scorer, block, mine, sums, fuse)
    if problem.options.checks_delta:  # The caller is promised the delta of the output that it handed over.
        rows = slice(None if inputs.cu_seqlens_q is None else int(inputs.cu_seqlens_q[-1]))
        sums.delta[..., rows, :] = (saved.out.to(dtype) * saved.dout)[..., rows, :].sum(-1, keepdim=True)
    _store(gradients, sums)


def captured_gradients(
    problem: Problem, inputs: Inputs[Tensor], saved: Saved[Tensor], *gradients: Tensor | None
) -> None:
    """A sum may have a term for every score, so it is kept in float64."""
    sums = [None if x is None else torch.zeros_like(x, dtype=torch.float64) for x in gradients]
    with torch.autocast("cpu", enabled=False):
        for scorer, block, mine in _backward_blocks(problem, inputs, saved, False):
            shift = deltas(mine)[1]
            for tile in block.tiles:
                scores = scorer.scores(tile)
                assert scorer.mod is not None and scores.unmodified is not None
                ds = _score_gradient(scorer, tile, scores, mine, shift)[1]
                scorer.mod.add_gradients(scores.unmodified, tile.rows, tile.columns, ds, sums)
    _store(gradients, sums)


def _backward_blocks(
    problem: Problem, inputs: Inputs[Tensor], saved: Saved[Tensor], fuse: bool
) -> Iterator[tuple[Scorer, Block, Saved[Tensor]]]:
    """Each with its own rows of `saved`."""
    saved = saved._replace(lse=never_empty(saved.lse))
    # A 16-bit output's rounding would reach dq through delta, magnified by any offset that the keys share.
    redo = (problem.options.whole_rows or problem.options.checks_delta) and saved.out.itemsize == 2
    for part, blocks in walk(problem, inputs, fuse):
        scorer = Scorer(problem, inputs, part)
        for block in blocks:
            mine: Saved[Tensor] = Saved._make(
                None if x is None else part.of_queries(x)[..., block.rows, :].to(problem.lse_dtype) for x in saved
            )
            if redo:
                block = block._replace(tiles=list(block.tiles))
                out, lse, *_ = _attend(scorer, block, fused.takes(problem))
                if not problem.options.whole_rows:
                    out = out.where(_is_whole(mine, out, lse, torch.finfo(saved.out.dtype).eps), mine.out)
                mine = mine._replace(out=out)
            yield scorer, block, mine


def _is_whole(saved: Saved[Tensor], out: Tensor, lse: Tensor, eps: float) -> Tensor:
    """For each row: whether what was saved is this `out` and `lse`, but for rounding."""
    error, size = (x.abs().amax(-1, keepdim=True) for x in (saved.out - out, out))
    return ((saved.lse - lse).abs() < eps / 4 + 2**-20 * lse.abs()) & (error <= eps * size)


def _store(gradients: Sequence[Tensor | None], sums: Sequence[Tensor | None]) -> None:
    for x, total in zip(gradients, sums, strict=True):
        if x is not None and total is not None and total is not x:
            x.copy_(total)


def deltas(saved: Saved[Tensor]) -> tuple[Tensor, Tensor]:
    """delta, and delta - dlse."""
    delta = (saved.out * saved.dout).sum(-1, keepdim=True)
    # An empty row's dlse is often NaN, having come through -inf, and 0 * NaN would spread it.
    return delta, delta if saved.dlse is None else (delta - saved.dlse).masked_fill_(saved.lse.isinf(), 0)


def _add_gradients(scorer: Scorer, block: Block, saved: Saved[Tensor], sums: Gradients[Tensor], fuse: bool) -> None:
    """Adds one block's share to `sums`. `saved` holds that block's rows alone."""
    part, scale = scorer.part, scorer.problem.scale
    q, dq = scorer.q[..., block.rows, :], part.of_queries(sums.dq)[..., block.rows, :]
    dk, dv = part.of_keys(sums.dk), part.of_keys(sums.dv)
    part.of_queries(sums.delta)[..., block.rows, :], shift = deltas(saved)
    for tile in block.tiles:
        k, v = scorer.k[..., tile.columns, :], scorer.v[..., tile.columns, :]
        if fuse and tile.hidden is None:
            causal = isinstance(tile, Triangle)
            tile_dq, tile_dk, tile_dv = fused.backward(saved.dout, q, k, v, saved.out, saved.lse, scale, causal)
        elif isinstance(tile, Band):
            assert tile.hidden is not None
            tile_dq, tile_dk, tile_dv = band.backward(saved.dout, q, k, v, saved.out, saved.lse, tile.hidden, scale)
        else:
            scores = scorer.scores(tile, with_gain=True)
            p, ds = _score_gradient(scorer, tile, scores, saved, shift)
            if sums.dbias is not None:
                share = part.of_scores(sums.dbias, tile.rows, tile.columns)
                share += ds.sum_to_size(share.shape)
            if scores.gain is not None:  # That of a score function may be NaN where a score is hidden.
                ds *= scores.gain if scorer.mod is None else scores.gain.where(ds != 0, 0)
            tile_dq = times(ds, k).mul_(scale)
            tile_dk = (by_group(ds, k).mT @ by_group(q, k)).mul_(scale)
            tile_dv = by_group(p, v).mT @ by_group(saved.dout, v)
        dq += tile_dq
        dk[..., tile.columns, :].add_(tile_dk)
        dv[..., tile.columns, :].add_(tile_dv)


def _score_gradient(
    scorer: Scorer, tile: Tile, scores: Scores, saved: Saved[Tensor], shift: Tensor
) -> tuple[Tensor, Tensor]:
    """The probabilities after dropout, and the gradient of the scores before the mask."""
    keep = scorer.keep_factors(tile)
    p = repeated(normalise(scores.values, saved.lse, saved.lse_rest), tile)
    dp = times(saved.dout, scorer.v[..., tile.columns, :].mT)
    ds = (dp if keep is None else dp.mul_(keep)).sub_(shift).mul_(p)
    if scores.filled is not None:
        ds.masked_fill_(scores.filled, 0)
    return p if keep is None else p.mul_(keep), ds


def probabilities(problem: Problem, inputs: Inputs[Tensor], outputs: Outputs[Tensor], probs: Tensor) -> None:
    probs.zero_()
    statistics = (never_empty(outputs.lse), outputs.lse_rest)
    with torch.autocast("cpu", enabled=False):
        for part, blocks in walk(problem, inputs, False):
            scorer = Scorer(problem, inputs, part)
            for tile in (tile for block in blocks for tile in block.tiles):
                scores, dropped = scorer.scores(tile).values, scorer.dropped(tile)
                negative = None if dropped is None else dropped & ~scores.isneginf()
                lse, rest = (None if x is None else part.of_queries(x)[..., tile.rows, :] for x in statistics)
                assert lse is not None
                p = repeated(normalise(scores, lse, rest), tile)
                part.of_scores(probs, tile.rows, tile.columns).copy_(p if negative is None else p.where(~negative, -p))


def repeated(p: Tensor, tile: Tile) -> Tensor:
    return p if tile.repeats is None else p.mul_(tile.repeats)


def never_empty(lse: Tensor) -> Tensor:
    """With +inf for an empty row's LSE, all of that row's probabilities come out as 0."""
    return lse.masked_fill(lse.isneginf(), torch.inf)


def normalise(scores: Tensor, lse: Tensor, lse_rest: Tensor | None) -> Tensor:
    """Turns scores into probabilities, in place."""
    scores -= lse
    return (scores if lse_rest is None else scores.sub_(lse_rest)).exp_()
