-- Each check's pass rate for each day (UTC), latest first
SELECT
    start_time::DATE AS day, check_name, check_version,
    round(sum(weight * (status = 'pass')::INT) / sum(weight) FILTER (status IN ('pass', 'fail')), 6) AS pass_rate,
    count(*) FILTER (status = 'pass') AS passed,
    count(*) FILTER (status = 'fail') AS failed,
    count(*) FILTER (status IN ('unknown', 'error')) AS undecided
FROM scores
WHERE case_id IS NULL AND run_id IS NULL AND (service, session_id) IN (FROM production)
GROUP BY ALL
ORDER BY day DESC, check_name, check_version
