-- Each check's failure rate for each version of a service
WITH judged AS (
    SELECT s.*, coalesce(t.service_version, w.service_version) AS service_version
    FROM scores s
    JOIN sessions w USING (service, session_id)
    LEFT JOIN traces t ON s.level <> 'session' AND t.trace_id = s.trace_id
    WHERE s.case_id IS NULL AND s.run_id IS NULL AND (s.service, s.session_id) IN (FROM production)
)
SELECT
    check_name, check_version, service, service_version,
    round(sum(weight * (status = 'fail')::INT) / sum(weight) FILTER (status IN ('pass', 'fail')), 6) AS failure_rate,
    count(*) FILTER (status = 'fail') AS failed,
    count(*) FILTER (status = 'pass') AS passed,
    count(*) FILTER (status IN ('unknown', 'error')) AS undecided,
    min(start_time) AS first_seen
FROM judged
GROUP BY ALL
ORDER BY check_name, check_version, service, first_seen, service_version
