//! The comparisons with other stacks, as bars in an SVG file.

use super::row::{Row, Target, Unit};
use super::timed::Timed;

const PEERS: [&str; 5] = ["rdma-core", "libibverbs", "UCX", "UCP", "Open MPI"];
/// In pixels: the labels, the bar of a cost that equals the peer's, and each row.
const LEFT: f64 = 470.0;
const WHOLE: f64 = 240.0;
const PITCH: usize = 18;

pub fn draw(counts: &[Row], times: &[Timed]) -> String {
    let counts = counts.iter().map(|row| (row, row.ours / row.peer));
    let mut rows: Vec<_> = counts.chain(times.iter().map(|it| (&it.row, it.share()))).collect();
    rows.retain(|(row, _)| PEERS.contains(&row.against) && !matches!(row.target, Target::None));
    let (height, peer) = (PITCH * (rows.len() + 3), LEFT + WHOLE);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="{LEFT}" y="20" font-weight="bold">Bellpull's cost as a share of the peer's (less is better)</text>
<path d="M{peer} 28V{height}" stroke="#999"/>
"##
    );
    for ((row, share), y) in rows.into_iter().zip((2 * PITCH..).step_by(PITCH)) {
        let (width, baseline) = (WHOLE * share.min(1.6), y + 11);
        let measure = if row.unit == Unit::Instructions { "instructions" } else { "time" };
        let (label, end) =
            (format!("{} ({measure}, {})", row.case, row.against), LEFT + width + 5.0);
        svg += &format!(
            r##"<text x="{}" y="{baseline}" text-anchor="end">{label}</text><rect x="{LEFT}" y="{y}" width="{width:.0}" height="13" fill="#2a6fb0"/><text x="{end:.0}" y="{baseline}">{share:.2}</text>
"##,
            LEFT - 8.0
        );
    }
    svg + "</svg>\n"
}
