-- TPC-H's 22 queries in order, with the specification's validation parameters, for DuckDB.

select l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice),
    sum(l_extendedprice * (1 - l_discount)), sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)),
    avg(l_quantity), avg(l_extendedprice), avg(l_discount), count(*)
from lineitem where l_shipdate <= date '1998-12-01' - interval 90 day
group by all order by 1, 2;

select s_acctbal, s_name, n_name, p_partkey, p_mfgr, s_address, s_phone, s_comment
from part, supplier, partsupp, nation, region
where p_partkey = ps_partkey and s_suppkey = ps_suppkey and p_size = 15 and p_type like '%BRASS'
    and s_nationkey = n_nationkey and n_regionkey = r_regionkey and r_name = 'EUROPE'
    and ps_supplycost = (
        select min(ps_supplycost) from partsupp, supplier, nation, region
        where p_partkey = ps_partkey and s_suppkey = ps_suppkey and s_nationkey = n_nationkey
            and n_regionkey = r_regionkey and r_name = 'EUROPE')
order by s_acctbal desc, n_name, s_name, p_partkey limit 100;

select l_orderkey, o_orderdate, o_shippriority, sum(l_extendedprice * (1 - l_discount)) as revenue
from customer, orders, lineitem
where c_mktsegment = 'BUILDING' and c_custkey = o_custkey and l_orderkey = o_orderkey
    and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
group by all order by revenue desc, o_orderdate limit 10;

select o_orderpriority, count(*) from orders
where o_orderdate >= date '1993-07-01' and o_orderdate < date '1993-10-01'
    and exists (from lineitem where l_orderkey = o_orderkey and l_commitdate < l_receiptdate)
group by all order by 1;

select n_name, sum(l_extendedprice * (1 - l_discount)) as revenue
from customer, orders, lineitem, supplier, nation, region
where c_custkey = o_custkey and l_orderkey = o_orderkey and l_suppkey = s_suppkey
    and c_nationkey = s_nationkey and s_nationkey = n_nationkey and n_regionkey = r_regionkey
    and r_name = 'ASIA' and year(o_orderdate) = 1994
group by all order by revenue desc;

select sum(l_extendedprice * l_discount) from lineitem
where year(l_shipdate) = 1994 and l_discount between 0.05 and 0.07 and l_quantity < 24;

select n1.n_name, n2.n_name, year(l_shipdate), sum(l_extendedprice * (1 - l_discount))
from supplier, lineitem, orders, customer, nation n1, nation n2
where s_suppkey = l_suppkey and o_orderkey = l_orderkey and c_custkey = o_custkey
    and s_nationkey = n1.n_nationkey and c_nationkey = n2.n_nationkey
    and (n1.n_name = 'FRANCE' and n2.n_name = 'GERMANY'
        or n1.n_name = 'GERMANY' and n2.n_name = 'FRANCE')
    and year(l_shipdate) between 1995 and 1996
group by all order by 1, 2, 3;

select year(o_orderdate),
    sum(if(n2.n_name = 'BRAZIL', l_extendedprice * (1 - l_discount), 0))
        / sum(l_extendedprice * (1 - l_discount))
from part, supplier, lineitem, orders, customer, nation n1, nation n2, region
where p_partkey = l_partkey and s_suppkey = l_suppkey and l_orderkey = o_orderkey
    and o_custkey = c_custkey and c_nationkey = n1.n_nationkey and n1.n_regionkey = r_regionkey
    and r_name = 'AMERICA' and s_nationkey = n2.n_nationkey
    and year(o_orderdate) between 1995 and 1996 and p_type = 'ECONOMY ANODIZED STEEL'
group by all order by 1;

select n_name, year(o_orderdate),
    sum(l_extendedprice * (1 - l_discount) - ps_supplycost * l_quantity)
from part, supplier, lineitem, partsupp, orders, nation
where s_suppkey = l_suppkey and ps_suppkey = l_suppkey and ps_partkey = l_partkey
    and p_partkey = l_partkey and o_orderkey = l_orderkey and s_nationkey = n_nationkey
    and p_name like '%green%'
group by all order by 1, 2 desc;

select c_custkey, c_name, c_acctbal, c_phone, n_name, c_address, c_comment,
    sum(l_extendedprice * (1 - l_discount)) as revenue
from customer, orders, lineitem, nation
where c_custkey = o_custkey and l_orderkey = o_orderkey and c_nationkey = n_nationkey
    and o_orderdate >= date '1993-10-01' and o_orderdate < date '1994-01-01' and l_returnflag = 'R'
group by all order by revenue desc limit 20;

with stock as (
    select ps_partkey, ps_supplycost * ps_availqty as worth from partsupp, supplier, nation
    where ps_suppkey = s_suppkey and s_nationkey = n_nationkey and n_name = 'GERMANY')
select ps_partkey, sum(worth) from stock group by all
having sum(worth) > (select sum(worth) * 0.0001 from stock) order by round(sum(worth), 2) desc, 1;

select l_shipmode, count(*) filter (o_orderpriority in ('1-URGENT', '2-HIGH')),
    count(*) filter (o_orderpriority not in ('1-URGENT', '2-HIGH'))
from orders, lineitem
where o_orderkey = l_orderkey and l_shipmode in ('MAIL', 'SHIP') and l_commitdate < l_receiptdate
    and l_shipdate < l_commitdate and year(l_receiptdate) = 1994
group by all order by 1;

select c_count, count(*) as custdist
from (
    select c_custkey, count(o_orderkey) as c_count
    from customer left join orders on c_custkey = o_custkey
        and o_comment not like '%special%requests%'
    group by all)
group by all order by custdist desc, c_count desc;

select 100 * sum(if(p_type like 'PROMO%', l_extendedprice * (1 - l_discount), 0))
    / sum(l_extendedprice * (1 - l_discount))
from lineitem, part
where l_partkey = p_partkey and l_shipdate >= date '1995-09-01' and l_shipdate < date '1995-10-01';

with revenue as materialized (
    select l_suppkey, sum(l_extendedprice * (1 - l_discount)) as total from lineitem
    where l_shipdate >= date '1996-01-01' and l_shipdate < date '1996-04-01' group by all)
select s_suppkey, s_name, s_address, s_phone, total from supplier, revenue
where s_suppkey = l_suppkey and total = (select max(total) from revenue) order by 1;

select p_brand, p_type, p_size, count(distinct ps_suppkey) as suppliers from partsupp, part
where p_partkey = ps_partkey and p_brand <> 'Brand#45' and p_type not like 'MEDIUM POLISHED%'
    and p_size in (49, 14, 23, 45, 19, 3, 36, 9)
    and ps_suppkey not in (
        select s_suppkey from supplier where s_comment like '%Customer%Complaints%')
group by all order by suppliers desc, 1, 2, 3;

select coalesce(sum(l_extendedprice), 0) / 7 from lineitem, part
where p_partkey = l_partkey and p_brand = 'Brand#23' and p_container = 'MED BOX'
    and l_quantity < (select 0.2 * avg(l_quantity) from lineitem where l_partkey = p_partkey);

select c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice, sum(l_quantity)
from customer, orders, lineitem
where c_custkey = o_custkey and o_orderkey = l_orderkey
    and o_orderkey in (select l_orderkey from lineitem group by all having sum(l_quantity) > 300)
group by all order by o_totalprice desc, o_orderdate limit 100;

select sum(l_extendedprice * (1 - l_discount)) from lineitem, part
where p_partkey = l_partkey and l_shipmode in ('AIR', 'AIR REG')
    and l_shipinstruct = 'DELIVER IN PERSON'
    and (p_brand = 'Brand#12' and p_container in ('SM CASE', 'SM BOX', 'SM PACK', 'SM PKG')
            and l_quantity between 1 and 11 and p_size between 1 and 5
        or p_brand = 'Brand#23' and p_container in ('MED BAG', 'MED BOX', 'MED PKG', 'MED PACK')
            and l_quantity between 10 and 20 and p_size between 1 and 10
        or p_brand = 'Brand#34' and p_container in ('LG CASE', 'LG BOX', 'LG PACK', 'LG PKG')
            and l_quantity between 20 and 30 and p_size between 1 and 15);

select s_name, s_address from supplier, nation
where s_nationkey = n_nationkey and n_name = 'CANADA' and s_suppkey in (
    select ps_suppkey from partsupp
    where ps_partkey in (select p_partkey from part where p_name like 'forest%')
        and ps_availqty > (
            select 0.5 * sum(l_quantity) from lineitem
            where l_partkey = ps_partkey and l_suppkey = ps_suppkey and year(l_shipdate) = 1994))
order by 1;

select s_name, count(*) as waiting from supplier, lineitem l1, orders, nation
where s_suppkey = l1.l_suppkey and o_orderkey = l1.l_orderkey and o_orderstatus = 'F'
    and l1.l_receiptdate > l1.l_commitdate and s_nationkey = n_nationkey and n_name = 'SAUDI ARABIA'
    and exists (
        from lineitem l2 where l2.l_orderkey = l1.l_orderkey and l2.l_suppkey <> l1.l_suppkey)
    and not exists (
        from lineitem l3 where l3.l_orderkey = l1.l_orderkey and l3.l_suppkey <> l1.l_suppkey
            and l3.l_receiptdate > l3.l_commitdate)
group by all order by waiting desc, s_name limit 100;

with chosen as (
    select c_phone[1:2] as code, c_custkey, c_acctbal from customer
    where c_phone[1:2] in ('13', '31', '23', '29', '30', '18', '17'))
select code, count(*), sum(c_acctbal) from chosen
where c_acctbal > (select avg(c_acctbal) from chosen where c_acctbal > 0)
    and not exists (from orders where o_custkey = c_custkey)
group by all order by 1;
