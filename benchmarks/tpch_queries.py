"""TPC-H's 22 queries on Dask dataframes. Each takes the tables, and returns a lazy result.

Rows and columns come in the order of tpch_queries.sql.
"""

from pandas import Timestamp


def join(left, right, left_on, right_on, how="inner"):
    return left.merge(right, left_on=left_on, right_on=right_on, how=how)


def during(frame, column, start, end):
    return frame[(frame[column] >= Timestamp(start)) & (frame[column] < Timestamp(end))]


def with_revenue(items):
    return items.assign(revenue=items.l_extendedprice * (1 - items.l_discount))


def totals(frame, keys, columns):
    return frame.groupby(keys)[columns].sum().reset_index()


def counts(frame, keys):
    return frame.groupby(keys).size().to_frame("count").reset_index()


def first(frame, order, limit=None):
    """A column whose name follows a minus sign is sorted from the largest down."""
    names, ascending = [name.lstrip("-") for name in order], [name[0] != "-" for name in order]
    frame = frame.sort_values(names, ascending=ascending)
    return frame.head(limit, npartitions=-1, compute=False) if limit else frame


def nations_in(t, region):
    return join(t.nation, t.region[t.region.r_name == region], "n_regionkey", "r_regionkey")


def suppliers_in(t, nation):
    return join(t.supplier, t.nation[t.nation.n_name == nation], "s_nationkey", "n_nationkey")


def q1(t):
    items = with_revenue(t.lineitem[t.lineitem.l_shipdate <= Timestamp("1998-09-02")])
    items = items.assign(charge=items.revenue * (1 + items.l_tax))
    keys = ["l_returnflag", "l_linestatus"]
    summary = items.groupby(keys).agg(
        quantity=("l_quantity", "sum"),
        price=("l_extendedprice", "sum"),
        revenue=("revenue", "sum"),
        charge=("charge", "sum"),
        mean_quantity=("l_quantity", "mean"),
        mean_price=("l_extendedprice", "mean"),
        mean_discount=("l_discount", "mean"),
        count=("l_quantity", "count"),
    )
    return first(summary.reset_index(), keys)


def q2(t):
    suppliers = join(t.supplier, nations_in(t, "EUROPE"), "s_nationkey", "n_nationkey")
    parts = t.part[(t.part.p_size == 15) & t.part.p_type.str.endswith("BRASS")]
    offers = join(t.partsupp, parts, "ps_partkey", "p_partkey")
    offers = join(offers, suppliers, "ps_suppkey", "s_suppkey")
    cheapest = offers.groupby("p_partkey").ps_supplycost.min().reset_index()
    best = offers.merge(cheapest, on=["p_partkey", "ps_supplycost"])
    best = best[
        [
            "s_acctbal",
            "s_name",
            "n_name",
            "p_partkey",
            "p_mfgr",
            "s_address",
            "s_phone",
            "s_comment",
        ]
    ]
    return first(best, ["-s_acctbal", "n_name", "s_name", "p_partkey"], 100)


def q3(t):
    day = Timestamp("1995-03-15")
    customers = t.customer[t.customer.c_mktsegment == "BUILDING"]
    orders = join(t.orders[t.orders.o_orderdate < day], customers, "o_custkey", "c_custkey")
    items = join(t.lineitem[t.lineitem.l_shipdate > day], orders, "l_orderkey", "o_orderkey")
    keys = ["l_orderkey", "o_orderdate", "o_shippriority"]
    return first(totals(with_revenue(items), keys, "revenue"), ["-revenue", "o_orderdate"], 10)


def q4(t):
    late = t.lineitem[t.lineitem.l_commitdate < t.lineitem.l_receiptdate]
    orders = during(t.orders, "o_orderdate", "1993-07-01", "1993-10-01")
    orders = join(orders, late[["l_orderkey"]], "o_orderkey", "l_orderkey", "leftsemi")
    return first(counts(orders, "o_orderpriority"), ["o_orderpriority"])


def q5(t):
    customers = join(t.customer, nations_in(t, "ASIA"), "c_nationkey", "n_nationkey")
    orders = during(t.orders, "o_orderdate", "1994", "1995")
    orders = join(orders, customers, "o_custkey", "c_custkey")
    items = join(t.lineitem, orders, "l_orderkey", "o_orderkey")
    items = join(items, t.supplier, ["l_suppkey", "c_nationkey"], ["s_suppkey", "s_nationkey"])
    return first(totals(with_revenue(items), "n_name", "revenue"), ["-revenue"])


def q6(t):
    items = during(t.lineitem, "l_shipdate", "1994", "1995")
    items = items[items.l_discount.between(0.05, 0.07) & (items.l_quantity < 24)]
    return (items.l_extendedprice * items.l_discount).sum()


def q7(t):
    nations = t.nation[t.nation.n_name.isin(["FRANCE", "GERMANY"])][["n_nationkey", "n_name"]]
    suppliers = join(t.supplier, nations, "s_nationkey", "n_nationkey")
    suppliers = suppliers[["s_suppkey", "n_name"]].rename(columns={"n_name": "origin"})
    customers = join(t.customer, nations, "c_nationkey", "n_nationkey")
    orders = join(t.orders, customers, "o_custkey", "c_custkey")
    items = during(t.lineitem, "l_shipdate", "1995", "1997")
    items = join(
        join(items, suppliers, "l_suppkey", "s_suppkey"), orders, "l_orderkey", "o_orderkey"
    )
    items = with_revenue(items[items.origin != items.n_name])
    keys = ["origin", "n_name", "year"]
    return first(totals(items.assign(year=items.l_shipdate.dt.year), keys, "revenue"), keys)


def q8(t):
    parts = t.part[t.part.p_type == "ECONOMY ANODIZED STEEL"]
    customers = join(t.customer, nations_in(t, "AMERICA"), "c_nationkey", "n_nationkey")
    orders = during(t.orders, "o_orderdate", "1995", "1997")
    orders = join(orders, customers[["c_custkey"]], "o_custkey", "c_custkey")
    suppliers = join(t.supplier, t.nation, "s_nationkey", "n_nationkey")
    items = join(
        join(t.lineitem, parts, "l_partkey", "p_partkey"), orders, "l_orderkey", "o_orderkey"
    )
    items = with_revenue(join(items, suppliers, "l_suppkey", "s_suppkey"))
    own = items.revenue.where(items.n_name == "BRAZIL", 0)
    years = totals(
        items.assign(year=items.o_orderdate.dt.year, own=own), "year", ["own", "revenue"]
    )
    return first(years.assign(share=years.own / years.revenue)[["year", "share"]], ["year"])


def q9(t):
    parts = t.part[t.part.p_name.str.contains("green")]
    suppliers = join(t.supplier, t.nation, "s_nationkey", "n_nationkey")
    offers = join(t.partsupp, parts, "ps_partkey", "p_partkey")
    offers = join(offers, suppliers, "ps_suppkey", "s_suppkey")
    items = join(t.lineitem, offers, ["l_partkey", "l_suppkey"], ["ps_partkey", "ps_suppkey"])
    items = with_revenue(join(items, t.orders, "l_orderkey", "o_orderkey"))
    profit = items.revenue - items.ps_supplycost * items.l_quantity
    items = items.assign(year=items.o_orderdate.dt.year, profit=profit)
    return first(totals(items, ["n_name", "year"], "profit"), ["n_name", "-year"])


def q10(t):
    orders = during(t.orders, "o_orderdate", "1993-10-01", "1994-01-01")
    items = join(t.lineitem[t.lineitem.l_returnflag == "R"], orders, "l_orderkey", "o_orderkey")
    customers = join(t.customer, t.nation, "c_nationkey", "n_nationkey")
    items = with_revenue(join(items, customers, "o_custkey", "c_custkey"))
    keys = ["c_custkey", "c_name", "c_acctbal", "c_phone", "n_name", "c_address", "c_comment"]
    return first(totals(items, keys, "revenue"), ["-revenue"], 20)


def q11(t):
    stock = join(t.partsupp, suppliers_in(t, "GERMANY"), "ps_suppkey", "s_suppkey")
    stock = stock.assign(worth=stock.ps_supplycost * stock.ps_availqty)
    parts = totals(stock, "ps_partkey", "worth")
    parts = parts[parts.worth > stock.worth.sum() * 0.0001]
    return first(parts.round(2), ["-worth", "ps_partkey"])


def q12(t):
    items = during(t.lineitem, "l_receiptdate", "1994", "1995")
    is_late = (items.l_commitdate < items.l_receiptdate) & (items.l_shipdate < items.l_commitdate)
    items = items[is_late & items.l_shipmode.isin(["MAIL", "SHIP"])]
    items = join(items, t.orders, "l_orderkey", "o_orderkey")
    is_high = items.o_orderpriority.isin(["1-URGENT", "2-HIGH"])
    items = items.assign(high=is_high.astype(int), low=(~is_high).astype(int))
    return first(totals(items, "l_shipmode", ["high", "low"]), ["l_shipmode"])


def q13(t):
    orders = t.orders[~t.orders.o_comment.str.contains("special.*requests")]
    orders = join(t.customer, orders, "c_custkey", "o_custkey", "left")
    customers = orders.groupby("c_custkey").o_orderkey.count().to_frame("orders")
    return first(counts(customers, "orders"), ["-count", "-orders"])


def q14(t):
    items = during(t.lineitem, "l_shipdate", "1995-09-01", "1995-10-01")
    items = with_revenue(join(items, t.part, "l_partkey", "p_partkey"))
    promoted = items.revenue.where(items.p_type.str.startswith("PROMO"), 0)
    return 100 * promoted.sum() / items.revenue.sum()


def q15(t):
    items = with_revenue(during(t.lineitem, "l_shipdate", "1996-01-01", "1996-04-01"))
    revenues = totals(items, "l_suppkey", "revenue")
    best = revenues[revenues.revenue == revenues.revenue.max()]
    best = join(t.supplier, best, "s_suppkey", "l_suppkey")
    return first(best[["s_suppkey", "s_name", "s_address", "s_phone", "revenue"]], ["s_suppkey"])


def q16(t):
    is_other = (t.part.p_brand != "Brand#45") & ~t.part.p_type.str.startswith("MEDIUM POLISHED")
    parts = t.part[is_other & t.part.p_size.isin([49, 14, 23, 45, 19, 3, 36, 9])]
    suppliers = t.supplier[~t.supplier.s_comment.str.contains("Customer.*Complaints")]
    offers = join(t.partsupp, parts, "ps_partkey", "p_partkey")
    offers = join(offers, suppliers, "ps_suppkey", "s_suppkey")
    keys = ["p_brand", "p_type", "p_size"]
    return first(counts(offers[[*keys, "ps_suppkey"]].drop_duplicates(), keys), ["-count", *keys])


def q17(t):
    parts = t.part[(t.part.p_brand == "Brand#23") & (t.part.p_container == "MED BOX")]
    items = join(t.lineitem, parts, "l_partkey", "p_partkey")
    usual = items.groupby("l_partkey").l_quantity.mean().to_frame("usual").reset_index()
    items = items.merge(usual, on="l_partkey")
    return items[items.l_quantity < 0.2 * items.usual].l_extendedprice.sum() / 7


def q18(t):
    sizes = totals(t.lineitem, "l_orderkey", "l_quantity")
    orders = join(t.orders, sizes[sizes.l_quantity > 300], "o_orderkey", "l_orderkey")
    orders = join(orders, t.customer, "o_custkey", "c_custkey")
    columns = ["c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice", "l_quantity"]
    return first(orders[columns], ["-o_totalprice", "o_orderdate"], 100)


def q19(t):
    by_air = t.lineitem.l_shipmode.isin(["AIR", "AIR REG"])
    items = t.lineitem[by_air & (t.lineitem.l_shipinstruct == "DELIVER IN PERSON")]
    items = with_revenue(join(items, t.part, "l_partkey", "p_partkey"))

    def are(brand, size, containers, least, largest):
        return (
            (items.p_brand == brand)
            & items.p_container.isin([f"{size} {kind}" for kind in containers])
            & items.l_quantity.between(least, least + 10)
            & items.p_size.between(1, largest)
        )

    small = are("Brand#12", "SM", ["CASE", "BOX", "PACK", "PKG"], 1, 5)
    medium = are("Brand#23", "MED", ["BAG", "BOX", "PKG", "PACK"], 10, 10)
    large = are("Brand#34", "LG", ["CASE", "BOX", "PACK", "PKG"], 20, 15)
    return items[small | medium | large].revenue.sum()


def q20(t):
    parts = t.part[t.part.p_name.str.startswith("forest")]
    items = join(during(t.lineitem, "l_shipdate", "1994", "1995"), parts, "l_partkey", "p_partkey")
    shipped = totals(items, ["l_partkey", "l_suppkey"], "l_quantity")
    stock = join(t.partsupp, shipped, ["ps_partkey", "ps_suppkey"], ["l_partkey", "l_suppkey"])
    excess = stock[stock.ps_availqty > 0.5 * stock.l_quantity][["ps_suppkey"]].drop_duplicates()
    suppliers = join(suppliers_in(t, "CANADA"), excess, "s_suppkey", "ps_suppkey")
    return first(suppliers[["s_name", "s_address"]], ["s_name"])


def q21(t):
    items = t.lineitem.assign(late=t.lineitem.l_receiptdate > t.lineitem.l_commitdate)
    items = join(items, t.orders[t.orders.o_orderstatus == "F"], "l_orderkey", "o_orderkey")
    shares = totals(items.astype({"late": int}), ["l_orderkey", "l_suppkey"], "late")
    shares = shares.assign(suppliers=1, tardy=(shares.late > 0).astype(int))
    orders = totals(shares, "l_orderkey", ["suppliers", "tardy"])
    orders = orders[(orders.suppliers > 1) & (orders.tardy == 1)][["l_orderkey"]]
    blamed = join(
        shares[shares.late > 0], suppliers_in(t, "SAUDI ARABIA"), "l_suppkey", "s_suppkey"
    )
    waits = totals(blamed.merge(orders, on="l_orderkey"), "s_name", "late")
    return first(waits, ["-late", "s_name"], 100)


def q22(t):
    customers = t.customer.assign(code=t.customer.c_phone.str.slice(0, 2))
    customers = customers[customers.code.isin(["13", "31", "23", "29", "30", "18", "17"])]
    usual = customers[customers.c_acctbal > 0].c_acctbal.mean()
    rich = join(customers[customers.c_acctbal > usual], t.orders, "c_custkey", "o_custkey", "left")
    idle = rich[rich.o_orderkey.isna()].assign(count=1)
    return first(totals(idle, "code", ["count", "c_acctbal"]), ["code"])


QUERIES = {f"q{number}": globals()[f"q{number}"] for number in range(1, 23)}
