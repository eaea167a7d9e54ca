import jaxpt


@jaxpt.register("objective", "thinned")
def thinned(row, rng):
    return row._replace(weights=row.weights * (rng.random(len(row.weights)) < 0.5))
