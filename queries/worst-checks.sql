-- Each check's pass rate on stored traffic, lowest first
SELECT
    check_name, check_version, level,
    round(sum(weight * (status = 'pass')::INT) / sum(weight) FILTER (status IN ('pass', 'fail')), 6) AS pass_rate,
    count(*) FILTER (status = 'pass') AS passed,
    count(*) FILTER (status = 'fail') AS failed,
    count(*) FILTER (status = 'unknown') AS unknown,
    count(*) FILTER (status = 'error') AS errors,
    count(*) FILTER (status = 'skipped') AS skipped
FROM scores
WHERE case_id IS NULL AND run_id IS NULL AND (service, session_id) IN (FROM production)
GROUP BY ALL
ORDER BY pass_rate NULLS LAST, failed DESC, check_name, check_version
